#!lua flags=no-writes
-- Read the family of a job: its tree from the first job down, as far as `most` jobs, and its board.
-- Request  id, most
-- Reply    members, parents before their children; board; false if there is no such job
-- include jobs/records/record

return reply(function()
  local job = record.load(request.id)
  if not job then return false end
  local root, members = job.lt_root or job.id, {}

  local function add(member, depth)
    local fields = record.export(member)
    fields.depth = depth
    members[#members + 1] = fields
    local room = math.min(request.most - #members, request.most_children)
    local has_more = member.lt_children and room > 0
    for _, id in ipairs(has_more and call("LRANGE", KEY.CHILDREN .. member.id, 0, room - 1) or {}) do
      local child = #members < request.most and record.load(id)
      if child then add(child, depth + 1) end
    end
  end

  add(record.load(root) or job, 0)
  return { members = members, board = to_map(call("HGETALL", KEY.BOARD .. root)) }
end)
