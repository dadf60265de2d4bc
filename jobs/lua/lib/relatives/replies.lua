-- A person's reply to an agent's job that has ended.
-- include jobs/running/ending

local replies = {}
do
  -- Makes the job `id`, which is about to be stored, the reply to `asked` {job, by}, by adding to its
  -- fields. Returns nil, or why it may not be.
  function replies.take_over(asked, id, fields)
    local job = record.load(asked.job)
    if not job then return "is no longer on record" end
    if not job.lt_ended then return "is still " .. job.state .. "; reply once it has ended" end
    if job.lt_reply and record.load(job.lt_reply) then
      return "has just been answered, by job " .. job.lt_reply
    end

    history.add_decision(job, { event = "reply", by = asked.by, note = "goes on as job " .. id })
    audit("reply", "job:" .. job.id, asked.by, "goes on as job " .. id)
    record.set(job, { lt_reply = id })
    ending.mark_answered(job)
    fields.lt_replies_to, fields.lt_session, fields.lt_host = job.id, job.lt_session, job.lt_host
    fields.group_id = batches.takes_relatives_of(job) and job.batch or nil
    fields.lt_origin, fields.lt_serial =
      fields.lt_origin or job.lt_origin, fields.lt_serial or job.lt_serial
  end

  function replies.note_stored(job) sessions.tie(job) end
end
