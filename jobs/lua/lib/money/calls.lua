-- A paid call, from its admission until it is charged.
--
-- A job's calls are listed in its reservation, and are lost with its worker. One that `is_lasting`
-- goes on at its provider without a worker, so it keeps that reservation when the lease runs out.
-- Those in provider batches are such. If its job ends first, one of those `is_left`, and holds its
-- money by itself. A call of no job has a lease of its own.
-- include admission/headroom
-- include admission/call_rules
-- include admission/caps
-- include admission/concurrency
-- include admission/rate
-- include jobs/money/charges
-- include jobs/money/provider_batches
-- include jobs/money/reserving
-- include jobs/records/history
-- include jobs/records/journal
-- include jobs/running/reservations
-- include jobs/running/troubles

local calls = {}
do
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

  calls.find = find

  function calls.renew(id) call("ZADD", KEY.CALL_LEASES, "XX", now_ms + policy.lease_ms, id) end

  -- If the job goes back in line, that is the provider which it waits for, or which is held.
  local function note_refused(reservation, paid)
    if reservation.demand.others then reservation.refused_at = paid.provider end
  end

  local function money_of(reservation)
    local money = reserving.describe(reservation)
    money.max_cost, money.shares = reservation.max_cost, reservation.demand.shares
    money.can_wait = reservation.idempotent or reservation.parks and reservation.parks.budget
    return money
  end

  local function join_batch(paid, reservation)
    paid.provider_batch, paid.is_lasting = provider_batches.join(paid, paid.joins), true
    paid.entry, paid.is_whole_job = paid.joins.entry, reservation.is_model_call
    paid.joins, reservation.batched = nil, reservation.batched or {}
    reservation.batched[paid.id] = paid.provider_batch
    -- An estimate is at the standard price, and would keep other jobs out of the budget for hours.
    if paid.terms.guess then reservation.demand.cost = nil end
  end

  -- Money that provider batches hold may take hours to come back. A job that has nothing to lose
  -- waits for it in its lane.
  local function is_better_put_back(paid, who, reservation)
    if not reservation or reservation.used or next(reservation.calls or {}) then return false end
    return paid.joins
      or concurrency.batched(who.provider_scope) + concurrency.batched(who.tenant_scope) > 0
  end

  local function take(paid, who, grant, reservation)
    if paid.joins then
      join_batch(paid, reservation)
    else
      call_rules.admit(who, paid.tokens)
    end
    caps.hold(who, grant.bound)
    local terms = paid.terms
    paid.drawn = terms.draws and headroom.draw(paid.provider, paid.model, terms.draws)
    local guess = terms.guess and terms.guess * grant.ratio
    paid.guess = guess and grant.bound > 0 and math.min(guess, grant.bound) or guess
    paid.terms, paid.grant, paid.second, paid.day = nil, grant, window.second, budget.today()
    paid.asked_ms = now_ms
    paid.handler = paid.handler or reservation and reservation.handler or nil
    call("HSET", KEY.CALLS, paid.id, cjson.encode(paid))
    if not reservation then
      budget.reserve(paid.provider, paid.tenant, grant.bound)
      return call("ZADD", KEY.CALL_LEASES, now_ms + policy.lease_ms, paid.id)
    end
    reservation.calls = reservation.calls or {}
    reservation.calls[paid.id] =
      { provider = paid.provider, bound = grant.bound, is_lasting = paid.is_lasting }
    shares.add(reservation.demand.shares, "in_flight", grant.bound)
    reserving.renew(reservation)
  end

  -- A lost execution that is refused a call fails for that alone. If its job is back in line, that
  -- late outcome must not end it.
  local function disregard_outcome(paid)
    local job = record.load(paid.job)
    if job and job.state == "waiting" and job.lt_lost == paid.execution then
      record.set(job, { lt_lost = false })
    end
  end

  -- `paid` has id, provider, account, tenant, tokens (an estimate) and terms as caps.fit takes
  -- them, with `guess`, its worst case. It may have job and execution, handler, model,
  -- listed_model, tier, peak_ratio, allow_peak and is_lasting; or it `joins` a provider batch.
  -- Returns {grant}, {blockers}, or {is_over} if its execution is.
  function calls.admit(paid)
    local reservation = paid.job and reservations.find(paid.job)
    if paid.job and not (reservation and reservation.fence == paid.execution) then
      disregard_outcome(paid)
      return { is_over = true }
    end
    local known = find(paid.id)
    if known then
      calls.renew(paid.id)
      return { grant = known.grant }
    elseif paid.joins and (reservation.batched or {})[paid.id] then -- and it is answered already
      return { grant = { bound = 0, ratio = 1, in_peak = false } }
    end

    local who = who_of(paid)
    local ratio = paid.peak_ratio and peak.is_now(paid.provider) and paid.peak_ratio or 1
    local parks = reservation and reservation.parks
    if parks then who.allow_peak = record.lane(reservation.lane).allow_peak end
    local blockers = call_rules.check(who, not paid.joins and paid.tokens, paid.job, parks)
    if paid.terms.draws then
      headroom.check(blockers, paid.provider, paid.model, paid.terms.draws)
    end
    local grant, cap = caps.fit(who, paid.terms, ratio, reservation and money_of(reservation))
    if cap and cap.is_brief and is_better_put_back(paid, who, reservation) then
      cap.is_brief, cap.is_final = nil, true
    end
    -- Without a policy the call may not have been priced, so a cap must not refuse it for good.
    if not policy.problem or policy.is_waived then blockers[#blockers + 1] = cap end
    if not blockers[1] then
      grant.ratio, grant.in_peak = ratio, peak.is_now(paid.provider)
      take(paid, who, grant, reservation)
    end
    if reservation then
      for _, blocker in ipairs(blockers) do
        if blocker == cap or blocker.code == "hold" then note_refused(reservation, paid) end
      end
      reservation.waits = blockers[1] and { blockers = blockers, at_ms = now_ms }
      reservations.save(paid.job, reservation)
    end
    return blockers[1] and { blockers = blockers } or { grant = grant }
  end

  function calls.outlast_lease(reservation)
    for _, open in pairs(reservation.calls or {}) do
      if open.is_lasting then return true end
    end
    return false
  end

  -- For a call whose execution is over, or that had none.
  local function put_late(row, job, execution)
    charges.put(row, job)
    if job then history.amend(job, execution, row.cost or 0) end
  end

  local function ratio_waited_out(paid, reservation)
    return reservation.has_waited
      and not paid.grant.in_peak
      and paid.provider == record.lane(reservation.lane).provider
      and (paid.peak_ratio or policy.of_provider[paid.provider].peak_ratio)
  end

  -- Gives back the call's bound, and returns the row that it is charged.
  local function release(paid, used, reservation)
    local who, bound = who_of(paid), paid.grant.bound
    call("HDEL", KEY.CALLS, paid.id)
    caps.hold(who, -bound)
    if paid.drawn then headroom.learn(paid.provider, paid.model, paid.drawn, used.stated) end
    if not paid.provider_batch then
      call_rules.correct(who, paid.tokens, paid.second, used.tokens or 0)
      -- Launches are paced by the same setting, so they must see these tokens too.
      rate.spend("tokens", paid.provider, used.tokens or 0)
    end
    paid.day = charges.day(paid)
    local row = charges.row(paid, used, reservation and ratio_waited_out(paid, reservation))
    if reservation then
      reservation.calls[paid.id] = nil
      shares.add(reservation.demand.shares, "in_flight", -bound)
      charges.put(row, reservation)
      reserving.renew(reservation)
    else
      call("ZREM", KEY.CALL_LEASES, paid.id)
      if paid.is_left or not paid.job then budget.reserve(paid.provider, paid.tenant, -bound) end
      shares.add(paid.shares, "reserved", -bound)
      shares.add(paid.shares, "in_flight", -bound)
      put_late(row, paid.job and record.load(paid.job), paid.execution)
    end
    return row
  end

  -- Nobody will say what it used, so it is charged its bound, which a late word may correct.
  function calls.lose(id, reservation)
    local paid = find(id)
    if not paid then
      if reservation then reservation.calls[id] = nil end
      return call("ZREM", KEY.CALL_LEASES, id)
    end
    local used = { cost = paid.guess, is_estimate = true, tokens = paid.tokens, calls = 1 }
    local lost = { job = paid.job, execution = paid.execution, asked_ms = paid.asked_ms }
    lost.row = release(paid, used, reservation)
    lost.corrected = paid.job and (record.load(paid.job) or {}).lt_corrected
    call("SET", KEY.LOST_CALL .. id, cjson.encode(lost), "PX", CORRECTABLE_MS)
  end

  -- Its execution is over. One that is in a provider batch may still be billed, and is charged then.
  -- `left` is a list, which gets the id of such a one.
  function calls.leave(id, reservation, left)
    local paid = (reservation.batched or {})[id] and find(id)
    if not paid then return calls.lose(id, reservation) end
    reservation.calls[id], paid.is_left, paid.shares = nil, true, reservation.demand.shares
    call("HSET", KEY.CALLS, id, cjson.encode(paid))
    budget.reserve(paid.provider, paid.tenant, paid.grant.bound)
    shares.add(paid.shares, "reserved", paid.grant.bound)
    provider_batches.want_less(paid.provider_batch)
    left[#left + 1] = id
  end

  function calls.correct(id, used)
    local json = call("GETDEL", KEY.LOST_CALL .. id)
    if not json then return end
    local lost = cjson.decode(json)
    local job = lost.job and record.load(lost.job)
    if used.kept then journal.keep_late(job, used.kept, lost.asked_ms) end
    -- A person who has corrected the job's cost since has had the last word on it.
    if job and job.lt_corrected ~= lost.corrected then return end
    put_late(charges.negative(lost.row), job, lost.execution)
    put_late(charges.row(lost.row, used), job, lost.execution)
  end

  local function place_hold(paid, wanted)
    local reservation = paid.job and reservations.find(paid.job)
    local by = paid.job and "job " .. paid.job or "a call"
    troubles.place_hold(who_of(paid), wanted, by, reservation and reservation.worker)
  end

  -- `ended` has the call's id, and what it used as charges.row takes it. It may have a `hold` to
  -- place; one that names its own `payer` belongs to no call. It may have an answer to be `kept` in its
  -- job's journal.
  function calls.settle(ended)
    if ended.hold and ended.hold.payer then return place_hold(ended.hold.payer, ended.hold) end
    local paid = find(ended.id)
    if not paid then return calls.correct(ended.id, ended) end
    -- A worker that withdraws a call cannot know whether it is in a provider batch by now.
    if paid.provider_batch then return end
    local reservation = calls.finish(paid, ended)
    if reservation then reservations.save(paid.job, reservation) end
  end

  -- Charges it as `ended` says; its bound if that `is_lost`. Returns the reservation that held it,
  -- if one did, which the caller saves.
  function calls.finish(paid, ended)
    local reservation = paid.job and reservations.find(paid.job)
    if reservation and not (reservation.calls or {})[paid.id] then reservation = nil end
    if ended.is_lost then
      calls.lose(paid.id, reservation)
    else
      release(paid, ended, reservation)
      if reservation and not ended.calls then note_refused(reservation, paid) end
    end
    if ended.kept and reservation then
      journal.keep(paid.job, ended.kept)
    elseif ended.kept then
      journal.keep_late(record.load(paid.job), ended.kept, paid.asked_ms)
    end
    if reservation and ended.back_in_ms then reservation.back_at_ms = now_ms + ended.back_in_ms end
    if ended.hold then place_hold(paid, ended.hold) end
    if ended.calls and not ended.is_estimate and troubles.exist() then
      troubles.note_served(who_of(paid))
    end
    return reservation
  end
end
