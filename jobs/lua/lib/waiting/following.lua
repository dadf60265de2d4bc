-- A waiting job follows its handler: to another provider or account, into a pool, or to a member
-- of its pool that can work.
-- include jobs/waiting/pools

local following = {}
do
  local function entry_of(name) return policy.entry("handler:" .. name) or {} end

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
    local member = job.lt_pool and pools.member_for(job)
    if member and member ~= name then return following.to_member(job, job.lt_pool, member) end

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
      ["lt_needs:" .. job.lt_handler] = job.lt_needs,
      lt_tried = false,
    }
  end

  -- The fields that give a job to a handler, or to the member of a pool that is least busy. In an
  -- ordered pool it then finds its own member, as it enters its lane.
  function following.to_handler(job, name)
    local members = entry_of(name).members
    if not members then return following.to_member(job, false, name) end
    local function is_unfit(member) return not pools.may_take_over(member, job) end
    local function is_out(member) return is_unfit(member) or pools.is_shut(member) end
    local member = pools.least_active(members, is_out) or pools.least_active(members, is_unfit)
    return following.to_member(job, name, member or members[1])
  end

  -- The waiting jobs of a member, listed only for a pool whose jobs move.
  local function movable_key(pool, member) return KEY.MOVABLE .. pool .. " " .. member end

  -- Ids and places in turn, of the oldest that come after the place `after`.
  function following.movable(pool, member, after, most)
    local key, from = movable_key(pool, member), "(" .. after
    return call("ZRANGE", key, from, "inf", "BYSCORE", "LIMIT", 0, most, "WITHSCORES")
  end

  function following.forget_movable(pool, member, id) call("ZREM", movable_key(pool, member), id) end

  function following.list(job)
    if not (job.lt_pool and entry_of(job.lt_pool).moves) then return end
    call("ZADD", movable_key(job.lt_pool, job.lt_handler), digits(job.lt_seq), job.id)
  end

  function following.unlist(job)
    if not (job.lt_pool and job.lt_handler) then return end
    following.forget_movable(job.lt_pool, job.lt_handler, job.id)
  end
end
