-- What an execution is charged, as it is spent.
--
-- The totals are kept in its reservation, as `used`, and join the job's record when it ends. So a
-- charge never has to read that record, which may hold a large payload. Whoever passes a
-- reservation here saves it afterwards.
-- include admission/shares
-- include admission/peak
-- include admission/spending
-- include jobs/relatives/batches
-- include jobs/money/bookings
-- include jobs/records/stats

local charges = {}
on_first_use(charges, function()
  local FIELD_OF = {
    cost = "lt_spent",
    estimated = "lt_estimated",
    saved = "lt_saved",
    tokens = "lt_used_tokens",
    calls = "lt_calls",
  }

  -- The day that a charge falls on. Without a policy, the zone is unknown.
  function charges.day(since) return policy.problem and since.day or budget.today() end

  function charges.book(who, used, day)
    local charged = spending.charge(who, used, day)
    for measure, amount in pairs(charged) do
      -- These are counters for the metrics, so they never go down.
      if amount > 0 then counts.add(stats.key(who.provider), "used:" .. measure, amount) end
    end
    return charged
  end

  -- The fields of a job's record that a charge changes, with their new values.
  function charges.added(job, charged, basis)
    local fields = { lt_basis = job.lt_basis ~= "metered" and basis or nil }
    for measure, field in pairs(FIELD_OF) do
      if charged[measure] then fields[field] = (job[field] or 0) + charged[measure] end
    end
    return fields
  end

  function charges.add_to_job(job, charged, basis, booked)
    if job.batch then batches.charge(job, charged.cost) end
    local fields = charges.added(job, charged, basis)
    fields.lt_booked = booked and bookings.joined(job, booked)
    record.set(job, fields)
  end

  -- Charges a job for an execution that is over.
  function charges.add_late(job, who, used, day, basis)
    local charged = charges.book(who, used, day)
    charges.add_to_job(job, charged, basis, bookings.add(nil, who, used, day, charged))
    shares.amend(record.demand(job).shares, charged.cost or 0)
    return charged
  end

  function charges.spent(reservation) return reservation.used and reservation.used.cost or 0 end

  function charges.in_flight(reservation)
    local total = 0
    for _, bound in pairs(reservation.calls or {}) do
      total = total + bound
    end
    return total
  end

  local function estimate_of(reservation)
    if reservation.estimate == nil then reservation.estimate = reservation.demand.cost or false end
    return reservation.estimate
  end

  -- The launch estimate is the first part of what a job spends and reserves, not an extra.
  function charges.reserve_anew(reservation)
    local unspent = (estimate_of(reservation) or 0) - charges.spent(reservation)
    local demand, wanted = reservation.demand, math.max(unspent, charges.in_flight(reservation))
    budget.reserve(record.lane(reservation.lane), wanted - (demand.cost or 0))
    shares.add(demand.shares, "reserved", wanted - (demand.cost or 0))
    demand.cost = wanted
  end

  -- `used` is what spending.charge takes, and has a basis unless it is an estimate. Its
  -- `ratio` says how much more it would have cost in the peak that the job has waited out.
  function charges.add(reservation, used)
    local lane = record.lane(reservation.lane)
    used.handler = reservation.handler
    if reservation.has_waited and used.cost and used.ratio and not used.is_estimate then
      used.saved = used.cost * (used.ratio - 1)
    end
    local day = charges.day(reservation)
    local charged = charges.book(lane, used, day)
    reservation.booked = bookings.add(reservation.booked, lane, used, day, charged)
    local shared = reservation.demand.shares
    if shared then shares.add(shared, "spent", charged.cost or 0) end
    local total = reservation.used or {}
    for measure in pairs(FIELD_OF) do
      if charged[measure] then total[measure] = (total[measure] or 0) + charged[measure] end
    end
    if used.cost and (not total.basis or (used.cost > 0 and total.basis ~= "metered")) then
      total.basis = used.basis or total.basis
    end
    reservation.used = total
    return charged
  end

  -- Takes the totals that the execution has reported so far, so the same twice changes nothing.
  function charges.report(reservation, totals)
    if not totals.cost and not totals.tokens then return end
    local before = reservation.reported or {}
    charges.add(reservation, {
      cost = totals.cost and totals.cost - (before.cost or 0),
      tokens = totals.tokens and totals.tokens ~= 0 and totals.tokens - (before.tokens or 0) or nil,
      model = totals.model,
      basis = reservation.is_metered and totals.cost == 0 and "metered" or "reported",
      ratio = reservation.has_waited
        and not peak.is_now(record.lane(reservation.lane).provider)
        and policy.limits(record.lane(reservation.lane).provider_scope).peak_ratio,
    })
    reservation.reported =
      { cost = totals.cost or before.cost, tokens = totals.tokens or before.tokens }
  end

  -- Charges the last totals; or without a cost, what is left of the estimate. Returns what
  -- `charges.correct` needs.
  function charges.close(job, reservation, totals)
    charges.report(reservation, totals)
    local estimate, estimated = estimate_of(reservation), nil
    if estimate and not totals.cost then
      estimated = math.max(0, estimate - charges.spent(reservation))
      if estimated > 0 or not reservation.used then
        charges.add(reservation, { cost = estimated, is_estimate = true })
      end
    end
    local used = reservation.used
    if used then charges.add_to_job(job, used, used.basis, reservation.booked) end
    local reported = reservation.reported or {}
    return {
      cost = (reported.cost or 0) + (estimated or 0),
      estimated = estimated,
      tokens = totals.tokens or reservation.demand.tokens,
      reported_tokens = reported.tokens,
      day = charges.day(reservation),
      lane = reservation.lane,
      handler = reservation.handler,
    }
  end

  -- The job may have moved since it was charged. A charge of the first format does not say.
  function charges.lane_of(job, charged)
    return charged.lane and record.lane(charged.lane) or job.lane
  end

  -- Replaces the charge of an execution whose end nobody saw by its true totals.
  function charges.correct(job, charged, totals)
    local function add(used, basis)
      used.handler = charged.handler or not charged.lane and job.lt_handler or nil
      charges.add_late(job, charges.lane_of(job, charged), used, charged.day, basis)
    end
    if totals.tokens then add({ tokens = totals.tokens - (charged.reported_tokens or 0) }) end
    if not totals.cost then return end
    local estimated = charged.estimated or 0
    if estimated > 0 then add({ cost = -estimated, is_estimate = true }) end
    add({ cost = totals.cost - (charged.cost or 0) + estimated, model = totals.model }, "reported")
  end
end)
