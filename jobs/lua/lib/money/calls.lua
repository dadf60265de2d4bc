-- A paid call, from its admission until it is charged.
--
-- A job's calls are listed in its reservation and live by its lease. Any other has its own lease.
-- include admission/call_rules
-- include admission/caps
-- include admission/rate
-- include jobs/money/charges
-- include jobs/records/history
-- include jobs/running/reservations
-- include jobs/running/troubles

local calls = {}
on_first_use(calls, function()
  local CORRECTABLE_MS = 7 * 86400000

  local function who_of(paid)
    local who = scopes_of(paid.provider, paid.account, paid.tenant)
    who.allow_peak = paid.allow_peak
    who.model_scope = paid.listed_model and "model:" .. paid.provider .. ":" .. paid.listed_model
    return who
  end

  local function find(id)
    local json = call("HGET", KEY.CALLS, id)
    return json and cjson.decode(json)
  end

  function calls.renew(id) call("ZADD", KEY.CALL_LEASES, "XX", now_ms + policy.lease_ms, id) end

  function calls.raise_guess(id, guess)
    local paid = find(id)
    if not paid or not paid.guess or guess <= paid.guess then return end
    paid.guess = guess
    call("HSET", KEY.CALLS, id, cjson.encode(paid))
  end

  local function money_of(reservation)
    local in_flight = charges.in_flight(reservation)
    return {
      unspent = (reservation.demand.cost or 0) - in_flight,
      spent = (reservation.spent_before or 0) + charges.spent(reservation),
      in_flight = in_flight,
      max_cost = reservation.max_cost,
      shares = reservation.demand.shares,
      can_wait = reservation.parks and reservation.parks.budget,
    }
  end

  local function take(paid, who, grant, reservation)
    call_rules.admit(who, paid.tokens)
    caps.hold(who, grant.bound)
    local terms = paid.terms
    local guess = terms.guess and terms.guess * grant.ratio
    paid.guess = guess and grant.bound > 0 and math.min(guess, grant.bound) or guess
    paid.terms, paid.grant, paid.second, paid.day = nil, grant, window.SECOND, budget.today()
    call("HSET", KEY.CALLS, paid.id, cjson.encode(paid))
    if not reservation then
      budget.reserve(who, grant.bound)
      return call("ZADD", KEY.CALL_LEASES, now_ms + policy.lease_ms, paid.id)
    end
    reservation.calls = reservation.calls or {}
    reservation.calls[paid.id] = grant.bound
    shares.add(reservation.demand.shares, "in_flight", grant.bound)
    charges.reserve_anew(reservation)
  end

  -- `paid` has id, provider, account, tenant, tokens (an estimate) and terms as caps.fit takes
  -- them, with `guess`, its cost if it is lost. It may have job and execution, model,
  -- listed_model, peak_ratio and allow_peak.
  -- Returns {grant}, {blockers}, or {is_over} if its execution is.
  function calls.admit(paid)
    local reservation = paid.job and reservations.find(paid.job)
    if paid.job and not (reservation and reservation.fence == paid.execution) then
      return { is_over = true }
    end
    local known = find(paid.id)
    if known then
      calls.renew(paid.id)
      return { grant = known.grant }
    end

    local who = who_of(paid)
    local ratio = paid.peak_ratio and peak.is_now(paid.provider) and paid.peak_ratio or 1
    local parks = reservation and reservation.parks
    if parks then who.allow_peak = record.lane(reservation.lane).allow_peak end
    local blockers = call_rules.check(who, paid.tokens, paid.job, parks)
    local grant, cap = caps.fit(who, paid.terms, ratio, reservation and money_of(reservation))
    -- Without a policy the call may not have been priced, so a cap must not refuse it for good.
    if not policy.problem or policy.is_waived then blockers[#blockers + 1] = cap end
    if not blockers[1] then
      grant.ratio, grant.in_peak = ratio, peak.is_now(paid.provider)
      take(paid, who, grant, reservation)
    end
    if reservation then
      reservation.waits = blockers[1] and { blockers = blockers, at_ms = now_ms }
      reservations.save(paid.job, reservation)
    end
    return blockers[1] and { blockers = blockers } or { grant = grant }
  end

  local function release(paid, used, reservation)
    local who, bound = who_of(paid), paid.grant.bound
    call("HDEL", KEY.CALLS, paid.id)
    caps.hold(who, -bound)
    call_rules.correct(who, paid.tokens, paid.second, used.tokens or 0)
    -- Launches are paced by the same setting, so they must see these tokens too.
    rate.spend("tokens", paid.provider, used.tokens or 0)
    used.model = used.model or paid.model
    if not reservation then
      call("ZREM", KEY.CALL_LEASES, paid.id)
      if not paid.job then budget.reserve(who, -bound) end
      return charges.book(who, used, charges.day(paid))
    end
    used.ratio = not paid.grant.in_peak
      and (paid.peak_ratio or policy.limits(who.provider_scope).peak_ratio)
    reservation.calls[paid.id] = nil
    shares.add(reservation.demand.shares, "in_flight", -bound)
    local charged = charges.add(reservation, used)
    charges.reserve_anew(reservation)
    return charged
  end

  -- Nobody will say what it used, so it is charged its guess, which a late word may correct.
  function calls.lose(id, reservation)
    local paid = find(id)
    if not paid then return call("ZREM", KEY.CALL_LEASES, id) end
    local used = { cost = paid.guess, is_estimate = true, tokens = paid.tokens, calls = 1 }
    paid.charged = release(paid, used, reservation)
    paid.day, paid.handler = charges.day(paid), reservation and reservation.handler
    call("SET", KEY.LOST_CALL .. id, cjson.encode(paid), "PX", CORRECTABLE_MS)
  end

  function calls.correct(id, used)
    local json = call("GETDEL", KEY.LOST_CALL .. id)
    if not json then return end
    local paid = cjson.decode(json)
    local job, undone = paid.job and record.load(paid.job), { is_estimate = true }
    for measure, amount in pairs(paid.charged) do
      undone[measure] = -amount
    end
    for _, change in ipairs({ undone, used }) do
      change.handler, change.model = paid.handler, change.model or paid.model
      -- A person who has corrected the job's charge has had the last word on it.
      if not job then
        charges.book(who_of(paid), change, paid.day)
      elseif job.lt_corrected ~= paid.execution then
        local charged = charges.add_late(job, who_of(paid), change, paid.day, change.basis)
        history.amend(job, paid.execution, charged.cost or 0)
      end
    end
  end

  local function place_hold(paid, wanted)
    local who, by = who_of(paid), paid.job and "job " .. paid.job or "a call"
    local is_account = not wanted.scope and paid.account ~= "default"
    local scope = is_account and who.account_scope or who.provider_scope
    troubles.place_hold(scope, wanted, by)
  end

  -- `ended` has the call's id, and what charges.add takes. It may have a `hold` to place; one that
  -- names its own `payer` belongs to no call.
  function calls.settle(ended)
    if ended.hold and ended.hold.payer then return place_hold(ended.hold.payer, ended.hold) end
    local paid = find(ended.id)
    if not paid then return calls.correct(ended.id, ended) end
    local reservation = paid.job and reservations.find(paid.job)
    if reservation and not (reservation.calls or {})[paid.id] then reservation = nil end
    release(paid, ended, reservation)
    if reservation then reservations.save(paid.job, reservation) end
    if ended.hold then place_hold(paid, ended.hold) end
  end
end)
