#!lua flags=allow-oom
-- Keep the session that a running agent has named, and say whether it should park. The meter
-- asks that of each call; this is for agents whose calls lowtide does not see.
--
-- Request  job, execution; session {json, host}, if it is new
-- Reply    now_ms, and the first blocker that its handler parks for
-- include admission/call_rules
-- include admission/budget
-- include jobs/running/reservations
-- include jobs/running/sessions

return reply(function()
  local reservation, job = reservations.find(request.job), record.load(request.job)
  if not (job and reservation and reservation.fence == request.execution) then return {} end
  sessions.keep(job, request.session)

  local lane, parks, blockers = job.lane, record.handler(job).parks or {}, {}
  call_rules.check_parking(blockers, lane, parks)
  if parks.budget then
    budget.check(blockers, lane.provider_scope, 0)
    budget.check(blockers, lane.tenant_scope, 0)
  end
  if blockers[1] and blockers[1].code == "paused" then pause.describe(blockers[1]) end
  return { now_ms = now_ms, blocker = blockers[1] }
end)
