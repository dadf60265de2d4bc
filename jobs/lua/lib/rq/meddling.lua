-- What RQ's own code does to a stock job behind our back, and what its users mean by it.
-- include jobs/records/record

-- Of a job that is ending: whether a producer has enqueued its id again while it ran. A stale
-- `job.save()` writes the status too, but puts nothing in the queue.
function rq.is_enqueued_again(job)
  return job.lane.is_stock
    and job.state == "running"
    and job.status == "queued"
    and rq.is_listed(job.origin, job.id)
end

-- The job at the head of a stock queue. One that was saved and then pushed by its id may name
-- another queue or none, and is made this queue's. Nothing that has run is, since its entry may
-- be one that a producer sent twice.
function rq.load_pushed(id, queue)
  local job = record.load(id)
  if not job and redis.pcall("HEXISTS", rq.key("job", id), "data") == 1 then
    call("HSET", rq.key("job", id), "origin", queue)
    job = record.reload(id)
  end
  if not job or not job.lane.is_stock or job.state ~= "waiting" then return job end
  if job.lt_attempts and job.status ~= "created" then return job end
  if job.origin ~= queue and rq.is_listed(job.origin, id) then return job end
  if job.origin ~= queue or job.status ~= "queued" then
    rq.unschedule(job.origin, id)
    record.set(job, { origin = queue, status = "queued", enqueued_at = rq.now() })
    job.lane = record.lane(queue)
  end
  return job
end
