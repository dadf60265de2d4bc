-- A waiting job follows its handler: to another provider or account, or into a pool.
-- include admission/rules
-- include jobs/records/record

local following = {}
on_first_use(following, function()
  local function entry_of(name) return policy.entry("handler:" .. name) or {} end

  -- Whether a pause, a hold or a breaker keeps a pool's member from working.
  following.is_shut = once(function(name)
    local member = entry_of(name)
    if not member.provider then return true end
    local who = scopes_of(member.provider, member.account, "default")
    for _, found in ipairs(rules.check_account(rules.check_provider({}, who.provider), who)) do
      if not found.is_brief and found.code ~= "peak" and found.scope ~= "global" then
        return true
      end
    end
  end)

  local function lane_name(lane, provider, account)
    return provider .. "." .. account .. lane.name:match("^[^.]+%.[^.]+(.*)$")
  end

  local was_at = once(function(place) return call("SISMEMBER", KEY.HANDLER_PLACES, place) == 1 end)

  -- The fields to change, if the policy now wants the job elsewhere.
  function following.changes(job)
    local name, lane = job.lt_handler, job.lane
    if not name or lane.is_stock then return nil end
    local is_gone = not policy.entry("handler:" .. name)
    local pool = is_gone and job.lt_pool or name
    if entry_of(pool).members then return following.to_handler(job, pool) end

    -- A job may name a provider or an account of its own. Earlier versions did not note that, so
    -- only a job that is where its handler once was counts as having been left behind.
    local handler, provider, account = entry_of(name), lane.provider, lane.account
    if not handler.provider or job.lt_own_provider then return nil end
    if provider ~= handler.provider and was_at(name .. " " .. provider) then
      provider = handler.provider
    end
    if account ~= handler.account and not job.lt_own_account then
      if was_at(name .. " " .. lane.provider .. " " .. account) then account = handler.account end
    end
    if provider == lane.provider and account == lane.account then return nil end
    return { origin = lane_name(lane, provider, account), lt_needs = false }
  end

  -- An ordinary job needs none of the rest.
  on_first_use(following, function()
    -- The member with the fewest jobs, of those that `is_out` does not rule out.
    function following.least_active(members, is_out)
      local best, least
      for _, name in ipairs(members) do
        local load = counts.get(KEY.POOLED, name)
        if not is_out(name) and (not best or load < least) then
          best, least = name, load
        end
      end
      return best
    end

    -- The fields that hand a job to a member of a pool.
    function following.to_member(job, pool, name)
      local member = entry_of(name)
      if not member.provider then return nil end
      return {
        origin = lane_name(job.lane, member.provider, member.account),
        lt_pool = pool,
        lt_handler = name,
        lt_own_provider = false,
        lt_own_account = false,
        lt_needs = false,
        lt_tried = false,
      }
    end

    -- The fields that give a job to a handler, or to the member of a pool that is least busy.
    function following.to_handler(job, name)
      local members = entry_of(name).members
      local member = members and (following.least_active(members, following.is_shut) or members[1])
      return following.to_member(job, member and name or false, member or name)
    end

    -- The waiting jobs of a member, listed only for a pool whose jobs move.
    local function movable_key(pool, member) return KEY.MOVABLE .. pool .. " " .. member end

    function following.has_movable(pool, member)
      return call("EXISTS", movable_key(pool, member)) == 1
    end

    -- The ids of the oldest, which are listed no longer.
    function following.take_movable(pool, member, most)
      local ids = call("ZRANGE", movable_key(pool, member), 0, most - 1)
      if ids[1] then call("ZREM", movable_key(pool, member), unpack(ids)) end
      return ids
    end

    function following.list(job)
      if not (job.lt_pool and entry_of(job.lt_pool).moves) then return end
      call("ZADD", movable_key(job.lt_pool, job.lt_handler), digits(job.lt_seq), job.id)
    end

    function following.unlist(job)
      if not (job.lt_pool and job.lt_handler) then return end
      call("ZREM", movable_key(job.lt_pool, job.lt_handler), job.id)
    end
  end)
end)
