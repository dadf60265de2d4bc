#!lua
-- Move some of the jobs that were set aside under one scope to that scope's lines.
-- Request  key, the sorted set that has them; scope; code, the reason that they are counted under
-- Reply    how many jobs it moved
-- include jobs/waiting/waiting

local MOST_JOBS = 100

return reply(function()
  local page = call("ZRANGE", request.key, 0, MOST_JOBS - 1, "WITHSCORES")
  for i = 1, #page, 2 do
    local entry = page[i]
    local id, lane_name = entry:match("(%S+) (%S+)")
    redis.pcall("HDEL", rq.key("job", id), "lt_aside")
    lines.put(entry, { code = request.code, scope = request.scope }, tonumber(page[i + 1]))
    backlog.count(record.lane(lane_name), request.code, 1)
    call("ZREM", request.key, entry)
  end
  return #page / 2
end)
