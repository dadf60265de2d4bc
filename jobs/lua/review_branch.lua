#!lua flags=allow-oom
-- Record that a person has kept or dropped a job's branch. Sent again, it changes nothing.
-- Request  id; decision, by and perhaps the commit of its work; or only the id, to ask
-- Reply    jobs, the ids of those that share the branch while it waits for a review
-- replica awaited
-- include jobs/records/events
-- include jobs/running/ending

local ACTION = { kept = "keep", dropped = "drop" }

return reply(function()
  local job = record.load(request.id)
  local name = job and branches.place(job).branch
  local ids = name and branches.find(name).jobs or {}
  if not (name and request.decision) or (job.lt_review == request.decision and not ids[1]) then
    return { jobs = ids }
  end

  branches.open(job)
  local jobs, handler = branches.close(name, request.decision)
  for _, each in ipairs(jobs) do
    if each.state == "failed" and each.lt_needs_person then
      ending.mark_answered(each)
    elseif request.decision == "dropped" and each.lt_origin then
      events.publish("replied", each) -- Its to-do's note names the branch.
    end
  end
  local what = request.commit and name .. " at " .. request.commit or name
  audit(ACTION[request.decision], "job:" .. job.id, request.by, what)
  waiting.reconsider(concurrency.review_lock(handler or ""))
  return { jobs = ids }
end)
