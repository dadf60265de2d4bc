#!lua flags=no-writes
-- Count a page of the jobs in one state by what a change of policy could touch.
-- Request  state; skip, how many the earlier pages had
-- Reply    groups: "HANDLER POOL PROVIDER ACCOUNT OWN_PROVIDER OWN_ACCOUNT" -> jobs, with "." for
--          what a job lacks; skip, unless this page is the last
-- include jobs/records/record

local PAGE = 500
local FIELDS = { "origin", "lt_handler", "lt_pool", "lt_own_provider", "lt_own_account" }

return reply(function()
  local ids = call("ZRANGE", record.index(request.state), request.skip, request.skip + PAGE - 1)
  local groups = {}
  for _, id in ipairs(ids) do
    local found = redis.pcall("HMGET", rq.key("job", id), unpack(FIELDS))
    if found[1] then
      local lane = record.lane(found[1])
      local words = { found[2], found[3], lane.provider, lane.account, found[4], found[5] }
      for i = 1, #words do
        words[i] = words[i] or "."
      end
      local group = table.concat(words, " ")
      groups[group] = (groups[group] or 0) + 1
    end
  end
  return { groups = groups, skip = #ids == PAGE and request.skip + PAGE or nil }
end)
