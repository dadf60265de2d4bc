#!lua flags=allow-oom
-- Charge what calls and running jobs have used. Sending any of it twice changes nothing.
--
-- Request  ended, as calls.settle takes them; renewed, the ids of calls that go on;
--          reports: job, execution, and the totals so far, as reports.take takes them
-- Reply    lease_ms, now_ms; passed, by execution: the cap that it must stop at
-- replica awaited
-- include jobs/money/calls
-- include jobs/money/reports

return reply(function()
  for _, ended in ipairs(request.ended) do
    calls.settle(ended)
  end
  for _, id in ipairs(request.renewed) do
    calls.renew(id)
  end
  local passed = {}
  for _, totals in ipairs(request.reports) do
    local reservation = reservations.find(totals.job)
    if reservation and reservation.fence == totals.execution then
      reports.take(reservation, totals)
      reservations.save(totals.job, reservation)
      passed[totals.execution] = (totals.cost or 0) > 0 and reports.passed_cap(reservation) or nil
    end
  end
  return { lease_ms = policy.lease_ms, now_ms = now_ms, passed = passed }
end)
