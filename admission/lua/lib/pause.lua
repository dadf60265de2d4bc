-- Rule: nothing starts in a paused scope. A pause key pauses by existing.
-- The hash of known pauses only adds who and when; it never decides.
-- include admission/audit
-- include store/absence

local pause = { SUSPENDED = RQ_PREFIX .. ":suspended" }
do
  function pause.key(scope) return scope == "global" and KEY.PAUSE or KEY.PAUSE .. ":" .. scope end

  local find, known_pauses = once(function(scope)
    local is_absent = absent[pause.key(scope)] and (scope ~= "global" or absent[pause.SUSPENDED])
    return not is_absent and pause.read(scope)
  end)
  pause.find = find

  -- Asks about two scopes in one command.
  function pause.look_for(one, other)
    if known_pauses[one] ~= nil or known_pauses[other] ~= nil then return end
    look_for(pause.key(one), pause.key(other))
  end

  function pause.check(blockers, scope) blockers[#blockers + 1] = pause.find(scope) or nil end

  function pause.read(scope)
    local key = pause.key(scope)
    local ttl_ms = call("PTTL", key)
    if scope == "global" then
      local suspended_ms = call("PTTL", pause.SUSPENDED)
      if ttl_ms == -2 and suspended_ms ~= -2 then key = pause.SUSPENDED end
      ttl_ms = (ttl_ms == -1 or suspended_ms == -1) and -1 or math.max(ttl_ms, suspended_ms)
    end
    if ttl_ms == -2 then return nil end
    local text = key == pause.SUSPENDED and "rq suspend" or redis.pcall("GETRANGE", key, 0, 999)
    return {
      code = "paused",
      scope = scope,
      needs_person = ttl_ms == -1 or nil,
      reason = type(text) == "string" and text or "",
      wait_us = ttl_ms >= 0 and (ttl_ms + 1) * 1000 or nil,
    }
  end

  -- Adds who and when, if they are known of this very pause.
  function pause.describe(found)
    local known = cjson.decode(call("HGET", KEY.PAUSES, found.scope) or "{}")
    found.since_ms = known.since_ms
    found.by = known.reason == found.reason and known.by or "external"
    -- Noticing a pause from outside gives it a start, which must not make it another pause.
    local since_ms = found.by ~= "external" and found.since_ms or 0
    local ends_ms = call("PEXPIRETIME", pause.key(found.scope))
    local parts = { found.reason, found.by, digits(since_ms), digits(ends_ms) }
    found.version = redis.sha1hex(table.concat(parts, " ")):sub(1, 10)
    return found
  end

  -- Whether the scope's pause is another than the caller saw. "none" is the version of no pause.
  function pause.has_changed(scope, seen)
    local found = seen and pause.read(scope)
    return seen and seen ~= (found and pause.describe(found).version or "none")
  end

  function pause.remember(found, by, since_ms)
    local known = { by = by, reason = found.reason, since_ms = since_ms or now_ms }
    known.until_ms = found.wait_us and now_ms + found.wait_us / 1000
    call("HSET", KEY.PAUSES, found.scope, cjson.encode(known))
    audit("pause", found.scope, by, found.reason)
  end

  -- Records a pause that was set or overwritten from outside, the first time that it is seen.
  function pause.notice_found(found)
    local known = cjson.decode(call("HGET", KEY.PAUSES, found.scope) or "{}")
    if known.reason ~= found.reason or (known.until_ms and not found.wait_us) then
      pause.remember(found, "external", known.since_ms)
    end
  end

  function pause.notice(scope)
    local found = pause.find(scope)
    if found then pause.notice_found(found) end
  end

  -- Records the end of a known pause whose key is gone.
  function pause.notice_end(scope)
    local known = cjson.decode(call("HGET", KEY.PAUSES, scope))
    call("HDEL", KEY.PAUSES, scope)
    -- The end was worked out from the key's time to live, so it may be a little off.
    if known.until_ms and known.until_ms <= now_ms + 100 then
      return audit("pause_ended", scope, known.by, "its time ran out")
    end
    audit("resume", scope, "external", "its key was deleted")
  end

  -- One step through the keyspace, to find pauses that no waiting job has run into.
  function pause.scan(cursor, count)
    local step, scopes = call("SCAN", cursor, "MATCH", KEY.PAUSE .. ":*", "COUNT", count), {}
    for i, key in ipairs(step[2]) do
      scopes[i] = key:sub(#KEY.PAUSE + 2)
    end
    return step[1], scopes
  end
end
