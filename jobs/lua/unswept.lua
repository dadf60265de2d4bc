#!lua flags=no-writes
-- Whether a lease or a deadline has run out while nobody sweeps.
-- include jobs/running/reservations

return reply(function()
  local overdue = due(KEY.LEASES, 1)[1] or due(KEY.DEADLINES, 1)[1]
  return overdue ~= nil and reservations.is_unswept(call("HGET", KEY.SWEEP, "pulse_ms"))
end)
