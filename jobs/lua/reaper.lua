-- Ends leases that ran out, unless it may be Redis that was away and not the worker.
--
-- Every sweep leaves a pulse. After a gap in it, the workers get a moment to come back. If a
-- process that swept before the gap returns, or Redis has restarted, the gap was an outage, and
-- they get a whole lease.
-- include jobs/executions

local reaper = { STATE = "lowtide:sweep" }
do
  local MOMENT_MS = 1000
  local MOST_REAPED = 16

  function reaper.is_gap(pulse_ms) return now_ms - pulse_ms > math.min(2500, policy.lease_ms / 2) end

  -- When Redis started, if it has since we last looked. An ACL may keep that from us.
  local function restarted_ms(state)
    local info = redis.pcall("INFO", "server")
    if type(info) ~= "string" then return nil end
    local before = state.run_id
    state.run_id = info:match("run_id:(%x+)")
    local uptime_s = tonumber(info:match("uptime_in_seconds:(%d+)")) or 0
    return before and before ~= state.run_id and now_ms - uptime_s * 1000
  end

  -- Returns whether an expired lease is left for later.
  function reaper.run(state, last_sweep_ms)
    local grace_ms = tonumber(state.grace_ms) or 0
    if reaper.is_gap(tonumber(state.pulse_ms) or 0) then
      state.resumed_ms = now_ms
      grace_ms =
        math.max(grace_ms, now_ms + MOMENT_MS, (restarted_ms(state) or 0) + policy.lease_ms)
    end
    local resumed_ms = tonumber(state.resumed_ms) or 0
    if last_sweep_ms and last_sweep_ms < resumed_ms then
      grace_ms = math.max(grace_ms, resumed_ms + policy.lease_ms)
    end
    state.pulse_ms, state.grace_ms = now_ms, grace_ms

    local expired = waiting.due(executions.LEASES, MOST_REAPED)
    if now_ms < grace_ms then return expired[1] ~= nil, false end
    for _, id in ipairs(expired) do
      executions.lose(id)
    end
    executions.unpark_freed()
    return #expired == MOST_REAPED, true
  end
end
