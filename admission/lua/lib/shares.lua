-- Rule: jobs that share a cap, as a family shares its `max_cost`, together stay within it.
-- `scopes` are the names of such caps, like "family:ID". Each has limit, spent, reserved and
-- in_flight, in millionths. Only this library writes them; a cap goes with its job or batch.
-- include store/counts

local shares = {}
do
  local limit_of, limits = once(
    function(scope) return tonumber(call("HGET", KEY.SHARED .. scope, "limit")) end
  )
  local exists, existing = once(
    function(scope) return limit_of(scope) or call("EXISTS", KEY.SHARED .. scope) == 1 end
  )

  function shares.exists(scope) return exists(scope) and true end

  -- `fields` may have a limit and amounts. It needs some field, since no hash is empty.
  function shares.open(scope, fields)
    local arguments = {}
    for field, value in pairs(fields) do
      add_pair(arguments, field, value)
    end
    call("HSET", KEY.SHARED .. scope, unpack(arguments))
    limits[scope], existing[scope] = fields.limit, true
  end

  function shares.set_limit(scope, limit) shares.open(scope, { limit = limit }) end

  function shares.forget_spent(scope) call("HDEL", KEY.SHARED .. scope, "spent") end

  -- Lets the whole limit be spent again, unless that was granted since. Returns whether it did.
  function shares.grant_afresh(scope, since_ms)
    local key = KEY.SHARED .. scope
    if since_ms <= (tonumber(call("HGET", key, "granted_ms")) or 0) then return false end
    call("HSET", key, "spent", 0, "granted_ms", now_ms)
    return true
  end

  function shares.add(scopes, field, amount)
    for _, scope in ipairs(scopes or {}) do
      -- One whose key has gone must not come back without its limit and its expiry.
      if amount ~= 0 and exists(scope) then counts.add(KEY.SHARED .. scope, field, amount) end
    end
  end

  -- Only for charges.put. A cap that was granted afresh gets no more than its limit from a
  -- correction of what was spent before.
  function shares.charge(scopes, cost)
    for _, scope in ipairs(scopes) do
      local least = cost < 0 and -counts.get(KEY.SHARED .. scope, "spent") or 0
      shares.add({ scope }, "spent", math.max(cost, least))
    end
  end

  -- As a blocker; nil if it has no limit.
  function shares.describe(scope)
    local key, limit = KEY.SHARED .. scope, limit_of(scope) or nil
    return limit
      and {
        code = "budget",
        scope = scope,
        limit = limit,
        spent = counts.get(key, "spent"),
        reserved = counts.get(key, "reserved"),
        in_flight = counts.get(key, "in_flight"),
      }
  end

  function shares.check(blockers, scopes, estimate)
    for _, scope in ipairs(scopes or {}) do
      local found = shares.describe(scope)
      -- A job without an estimate still costs something.
      local needed = math.max(estimate or 0, 1)
      if found and found.spent + found.reserved + needed > found.limit then
        found.needed, found.needs_person = needed, found.spent + needed > found.limit or nil
        found.cause = found.needs_person and "spent" or "reserved"
        blockers[#blockers + 1] = found
      end
    end
    return blockers
  end

  -- The least that any of them has left, and which that is; nil if none has a limit.
  function shares.left(scopes)
    local least, tightest
    for _, scope in ipairs(scopes or {}) do
      local found = shares.describe(scope)
      if found and found.limit - found.spent < (least or math.huge) then
        least, tightest = found.limit - found.spent, scope
      end
    end
    return least, tightest
  end
end
