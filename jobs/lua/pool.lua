#!lua
-- What a pool needs to know in order to place jobs.
-- Request  pool; members: {handler, provider, account}; count of the jobs to place
-- Reply    members: {whether it is paused or held, its jobs that have not ended}; round, the
--          number of the first of these jobs among all that the pool has placed
-- include jobs/record

local IS_SHUT = { paused = true, hold = true, breaker = true }

return reply(function()
  local members = {}
  for i, member in ipairs(request.members) do
    local handler, provider, account = unpack(member)
    local who, is_shut = rules.who(provider, account, "default"), false
    for _, blocker in ipairs(rules.check_account(rules.check_provider({}, provider), who)) do
      is_shut = is_shut or IS_SHUT[blocker.code] and blocker.scope ~= "global" or false
    end
    members[i] = { is_shut, counts.get(record.POOLED, handler) }
  end
  local placed = call("HINCRBY", "lowtide:rounds", request.pool, request.count)
  return { members = members, round = placed - request.count }
end)
