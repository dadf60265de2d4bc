-- Rule: a provider or account that turned a job away is left alone for a while.
-- Holds are kept apart from pauses, so that the end of one never lifts the other.
-- include admission/audit
-- include store/absence

local hold = {
  NEEDS_PERSON = { bad_credentials = true, out_of_credit = true, repeated_error = true },
}
do
  local function read(scope)
    if absent[KEY.HOLDS] then return nil end
    local held = cjson.decode(call("HGET", KEY.HOLDS, scope) or "{}")
    if not held.until_ms or held.until_ms <= now_ms then return nil end
    held.code, held.scope, held.wait_us = "hold", scope, held.until_ms * 1000 - now_us
    held.is_for_person = hold.NEEDS_PERSON[held.cause or ""]
    return held
  end

  local found = per_run(read)
  local function find(scope) return found[scope] end
  hold.find = find

  function hold.check(blockers, scope)
    if found[scope] then blockers[#blockers + 1] = found[scope] end
  end

  -- A hold only lengthens. Returns whether it did.
  function hold.place(scope, cause, duration_ms, by, reason)
    local current, until_ms = find(scope), now_ms + duration_ms
    if duration_ms <= 0 or (current and current.until_ms >= until_ms) then return end
    local since_ms = current and current.since_ms or now_ms
    local held = { cause = cause, reason = reason, until_ms = until_ms, since_ms = since_ms }
    held.by = by -- If that is a job, its deletion erases the reason.
    call("HSET", KEY.HOLDS, scope, cjson.encode(held))
    found[scope], absent[KEY.HOLDS] = nil, nil
    audit("hold", scope, by, reason)
    return true
  end

  function hold.lift(scope, by)
    if not find(scope) then return false end
    call("HDEL", KEY.HOLDS, scope)
    found[scope] = nil
    audit("hold_lifted", scope, by)
    return true
  end

  function hold.sample(count) return call("HRANDFIELD", KEY.HOLDS, count) end

  function hold.forget_ended()
    for _, scope in ipairs(hold.sample(20)) do
      if not find(scope) then call("HDEL", KEY.HOLDS, scope) end
    end
  end
end
