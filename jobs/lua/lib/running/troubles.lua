-- Placing the hold that a refusal calls for: on whom, for how long, and whether people are told.
-- include admission/hold
-- include jobs/waiting/fitness

local troubles = {}
do
  -- Where nobody says how long the trouble lasts, each hold is twice the last, up to this.
  local LONGEST_MS = { rate_limited = 120000, outage = 300000, repeated_error = 3600000 }
  local SOON_MS = 60000
  -- A hold that comes back later than this after its end is news again.
  local REMEMBERED_MS = 86400000

  local exists, known = once(function(key) return call("EXISTS", key) == 1 end)
  function troubles.exist() return exists(KEY.TROUBLES) end

  function troubles.read(field)
    local found = cjson.decode(call("HGET", KEY.TROUBLES, field) or "{}")
    return (found.until_ms or 0) > now_ms and found or {}
  end

  function troubles.forget(scope) call("HDEL", KEY.TROUBLES, "held " .. scope, "streak " .. scope) end

  function troubles.save(field, trouble, duration_ms)
    local kept_ms = duration_ms + REMEMBERED_MS
    trouble.until_ms = now_ms + kept_ms
    call("HSET", KEY.TROUBLES, field, cjson.encode(trouble))
    if call("PTTL", KEY.TROUBLES) < kept_ms then call("PEXPIRE", KEY.TROUBLES, digits(kept_ms)) end
    known[KEY.TROUBLES] = true
  end

  function troubles.note_served(who)
    for _, scope in ipairs({ who.provider_scope, who.account_scope }) do
      -- Work that began before the hold proves nothing.
      if not hold.find(scope) then troubles.forget(scope) end
    end
  end

  local function longest_ms_of(wanted)
    return (wanted.kind ~= "rate_limited" or wanted.is_guess) and LONGEST_MS[wanted.kind]
  end

  local function length_ms(scope, wanted, last)
    local longest_ms = longest_ms_of(wanted)
    if not longest_ms or last.cause ~= wanted.kind then return wanted.duration_ms end
    -- Calls that were under way when it began are no news.
    if hold.find(scope) then return wanted.duration_ms end
    local is_back_soon = now_ms < last.ends_ms + last.length_ms + SOON_MS
    local doubled_ms = is_back_soon and math.min(2 * last.length_ms, longest_ms) or 0
    return math.max(wanted.duration_ms, doubled_ms)
  end

  -- What only a person can mend is told once, however often it recurs.
  local function place(scope, wanted, by)
    local kind, last = wanted.kind, troubles.read("held " .. scope)
    local duration_ms = length_ms(scope, wanted, last)
    local is_lengthened = hold.find(scope) and last.cause == kind
    if not hold.place(scope, kind, duration_ms, by, wanted.reason) then return end
    if not (hold.NEEDS_PERSON[kind] or longest_ms_of(wanted)) then return end
    local held = { cause = kind, ends_ms = now_ms + duration_ms }
    held.length_ms = is_lengthened and last.length_ms or duration_ms
    troubles.save("held " .. scope, held, duration_ms)
    if not hold.NEEDS_PERSON[kind] or last.cause == kind then return end
    local event = { kind = "held", at = digits(now_ms), id = by, description = scope .. " on hold" }
    event.hold = cjson.encode(hold.find(scope))
    call("XADD", KEY.EVENTS, "*", from_map(event))
  end

  -- `who` is what scopes_of gives. `wanted` may name the kind of scope.
  function troubles.scope_of(who, wanted)
    local is_account = wanted.scope == "account"
      or (not wanted.scope and who.account_scope ~= "account:" .. who.provider .. ":default")
    return is_account and who.account_scope or who.provider_scope
  end

  -- `wanted` has kind, duration_ms and reason. `worker` is the one that was turned away, if any.
  function troubles.place_hold(who, wanted, by, worker)
    if wanted.duration_ms <= 0 then return end
    local scope = troubles.scope_of(who, wanted)
    if wanted.kind == "bad_credentials" and scope == who.provider_scope then
      -- A key is in one process's environment, and the other workers may have a newer one.
      if fitness.has_other(who.provider, worker) then
        return worker and place(workers.scope(worker, who.provider), wanted, by)
      end
      if worker then wanted.reason = "on worker " .. worker .. ": " .. (wanted.reason or "") end
    end
    place(scope, wanted, by)
  end
end
