#!lua flags=allow-oom
-- Keep where a job is about to work, so that its work is found even if its worker is lost at once.
-- Request  job, execution, place
-- Reply    whether that execution still has the job
-- include jobs/records/record
-- include jobs/running/reservations

return reply(function()
  local reservation, job = reservations.find(request.job), record.load(request.job)
  if not (reservation and reservation.fence == request.execution) then return false end
  if job then record.set(job, { lt_place = request.place }) end
  return true
end)
