#!lua flags=no-writes
-- Whether a lease or a deadline has run out while nobody sweeps.
-- include jobs/reaper

return reply(function()
  local pulse_ms = tonumber(call("HGET", reaper.STATE, "pulse_ms")) or 0
  local overdue = waiting.due(executions.LEASES, 1)[1] or waiting.due(waiting.DEADLINES, 1)[1]
  return overdue ~= nil and reaper.is_gap(pulse_ms)
end)
