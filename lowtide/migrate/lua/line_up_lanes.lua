#!lua
-- Count the jobs of the next few lanes, and stand each lane in its line. A lane must be counted
-- once, so the place is kept in Redis.
-- Request  progress, its key
-- Reply    how many lanes it did
-- include jobs/waiting/waiting

-- Each lane is judged by its first job, whose payload may be large.
local MOST_LANES = 10

return reply(function()
  local after = "(" .. (call("HGET", request.progress, "last lane") or "")
  local names = call("ZRANGE", KEY.LANES, after, "+", "BYLEX", "LIMIT", 0, MOST_LANES)
  for _, name in ipairs(names) do
    local lane = record.lane(name)
    backlog.count(lane, "ready", lanes.size(lane))
    call("HSET", request.progress, "last lane", name)
    lanes.review(lane)
  end
  return #names
end)
