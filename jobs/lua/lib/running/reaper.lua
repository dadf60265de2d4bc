-- Ends leases that ran out, unless it may be Redis that was away and not the worker.
--
-- Sweeps come at least twice a second, so a gap between them means that either every worker or
-- Redis itself was away. The workers then get a second to renew their leases. If the process that
-- sweeps was there before the gap, or Redis has restarted, it was Redis, and they get a whole lease.
-- include jobs/running/executions

local reaper = {}
do
  local SHORT_GRACE_MS = 1000
  local MOST_REAPED = 16

  -- When Redis started, if it has since we last looked. An ACL may keep that from us.
  local function restarted_ms(state)
    local info = redis.pcall("INFO", "server")
    if type(info) ~= "string" then return nil end
    local before = state.run_id
    state.run_id = info:match("run_id:(%x+)")
    local uptime_s = tonumber(info:match("uptime_in_seconds:(%d+)")) or 0
    return before and before ~= state.run_id and now_ms - uptime_s * 1000
  end

  -- Returns whether an expired lease is left for later, and whether the grace is over.
  function reaper.run(state, last_sweep_ms)
    local grace_ms = tonumber(state.grace_ms) or 0
    if reservations.is_unswept(state.pulse_ms) then
      state.resumed_ms = now_ms
      grace_ms =
        math.max(grace_ms, now_ms + SHORT_GRACE_MS, (restarted_ms(state) or 0) + policy.lease_ms)
    end
    local resumed_ms = tonumber(state.resumed_ms) or 0
    if last_sweep_ms and last_sweep_ms < resumed_ms then
      grace_ms = math.max(grace_ms, resumed_ms + policy.lease_ms)
    end
    state.pulse_ms, state.grace_ms = now_ms, grace_ms

    local expired = due(KEY.LEASES, MOST_REAPED)
    if now_ms < grace_ms then return expired[1] ~= nil, false end
    local lost_calls = due(KEY.CALL_LEASES, MOST_REAPED)
    for _, id in ipairs(lost_calls) do
      calls.lose(id)
    end
    for _, id in ipairs(expired) do
      executions.lose(id)
    end
    return math.max(#expired, #lost_calls) == MOST_REAPED, true
  end
end
