#!lua flags=allow-oom
-- Whether executions that reached their worker late may still start. They have their tokens, slots
-- and estimates, so only what stops all work counts. Those that may start get a new lease.
--
-- Request  executions: {job id, execution id}; fail_open
-- Reply    for each, true or false
-- include admission/rules
-- include jobs/records/record
-- include jobs/running/reservations

local STOPS = { paused = true, no_policy = true, hold = true, peak = true }

local function may_start(id, execution)
  local reservation, job = reservations.find(id), record.load(id)
  if not reservation or reservation.fence ~= execution or not job or job.lt_stop then
    return false
  end
  local lane = record.lane(reservation.lane)
  local blockers = rules.check_provider({}, lane.provider)
  rules.check_account(blockers, lane)
  rules.check_tenant(blockers, lane, reservation.demand)
  for _, blocker in ipairs(blockers) do
    if STOPS[blocker.code] then return false end
  end
  reservations.lease(id)
  return true
end

return reply(function()
  local answers = {}
  for i, pair in ipairs(request.executions) do
    answers[i] = may_start(pair[1], pair[2])
  end
  return answers
end)
