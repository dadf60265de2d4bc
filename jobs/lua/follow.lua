#!lua flags=allow-oom
-- Move a page of the waiting jobs to where the policy now wants them. Each keeps its place in line.
-- Request  handlers, the set of handlers and pools that have changed; after, from the last reply
-- Reply    after, unless this page is the last
-- include jobs/waiting/waiting

local PAGE = 100

return reply(function()
  local index, after = record.index("waiting"), "(" .. (request.after or 0)
  local page = call("ZRANGE", index, after, "inf", "BYSCORE", "LIMIT", 0, PAGE, "WITHSCORES")
  for i = 1, #page, 2 do
    local names = redis.pcall("HMGET", rq.key("job", page[i]), "lt_handler", "lt_pool")
    local job = (request.handlers[names[1] or ""] or request.handlers[names[2] or ""])
      and record.load(page[i])
    if job and job.state == "waiting" and job.lt_seq and not waiting.follow(job) then
      following.list(job)
    end
  end
  return { after = page[2 * PAGE] }
end)
