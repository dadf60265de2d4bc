-- An agent's session, which only the host that has it can go on in.
--
-- `lt_session` is the latest that the job has had, and `lt_host` is where. With `lt_resumes`, the
-- job's next execution goes on there. A reply is a job that takes over another's session; the two
-- name each other in `lt_reply` and `lt_replies_to`.
-- include jobs/records/record

local sessions = {}
do
  local CHECK_EVERY_MS = 3600000

  function sessions.keep(job, session)
    record.set(job, { lt_session = session.json, lt_host = session.host })
  end

  -- The job is to go on in its session. Until it ends, the sweep looks whether its host is there.
  function sessions.tie(job)
    if not job.lt_session then return end
    record.set(job, { lt_resumes = 1, lt_host_missed = false })
    sessions.watch(job.id)
  end

  function sessions.watch(id) call("ZADD", KEY.TIED, now_ms + CHECK_EVERY_MS, id) end
  function sessions.unwatch(id) call("ZREM", KEY.TIED, id) end

  -- The ids of some jobs whose host is due to be looked for.
  function sessions.due(most) return due(KEY.TIED, most) end

  -- A person asks for the job again. Its text alone is the task, unless it is a step in a session.
  function sessions.start_again(job)
    if job.lt_resumes and (job.lt_replies_to or job.lt_then) then return sessions.tie(job) end
    record.set(job, { lt_resumes = false, lt_parked = false })
  end

  -- The jobs that this one goes on from, the nearest first.
  function sessions.earlier(job)
    local found = {}
    repeat
      job = job.lt_replies_to and record.load(job.lt_replies_to)
      found[#found + 1] = job or nil
    until not job
    return found
  end

  -- The job that stands for this one: itself if it succeeded, or else the last of its replies.
  function sessions.outcome_of(job)
    while job and job.lt_reply and job.state ~= "succeeded" and record.load(job.lt_reply) do
      job = record.load(job.lt_reply)
    end
    return job
  end
end
