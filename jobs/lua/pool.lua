#!lua
-- What a pool needs to know in order to place jobs.
-- Request  pool; members: {handler, provider, account}; count of the jobs to place
-- Reply    members: {the codes of its own blockers, its jobs that have not ended}; round, the
--          number of the first of these jobs among all that the pool has placed
-- include admission/rules
-- include admission/scopes

return reply(function()
  local members = {}
  for i, member in ipairs(request.members) do
    local handler, provider, account = unpack(member)
    local who, codes = scopes_of(provider, account, "default"), {}
    local blockers = rules.check_account(rules.check_provider({}, provider), who)
    local others = (policy.entry("handler:" .. handler) or {}).others
    for _, blocker in ipairs(rules.check_others(blockers, others)) do
      if blocker.scope ~= "global" then table.insert(codes, blocker.code) end
    end
    members[i] = { codes, counts.get(KEY.POOLED, handler) }
  end
  local placed = call("HINCRBY", KEY.ROUNDS, request.pool, request.count)
  return { members = members, round = placed - request.count }
end)
