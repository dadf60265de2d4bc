-- What an execution says that it has used, and the estimate that stands where it says nothing.
--
-- It reports `totals`: all of its cost and tokens so far, perhaps with a model and a tier. So the
-- same report twice changes nothing. With several models, `parts` has the same for each of them.
-- A cost that `is_partial` lacks what had no price.
-- include admission/peak
-- include jobs/money/charges
-- include jobs/money/reserving

local reports = {}
do
  local function payer_of(reservation)
    local lane = record.lane(reservation.lane)
    return charges.payer(lane, reservation.handler, charges.day(reservation))
  end

  local function less(amount, other) return amount and amount - (other or 0) end
  local function more(amount, other) return other and (amount or 0) + other or amount end

  -- Hands `charge` what is new in `totals`, for each model. `known` is what was reported before,
  -- and is brought up to date.
  local function charge_news(known, totals, charge)
    local tokens = totals.tokens ~= 0 and totals.tokens or nil
    local rest = { cost = less(totals.cost, known.cost), tokens = less(tokens, known.tokens) }
    known.cost, known.tokens = totals.cost or known.cost, tokens or known.tokens
    known.parts = known.parts or {}

    local function known_of(part)
      local name = (part.tier or charges.STANDARD) .. " " .. (part.model or "")
      known.parts[name] = known.parts[name] or {}
      return known.parts[name]
    end
    local function charge_to(part, news)
      local sum = known_of(part)
      sum.cost, sum.tokens = more(sum.cost, news.cost), more(sum.tokens, news.tokens)
      news.model, news.tier = part.model, part.tier
      charge(news)
    end

    for _, part in ipairs(totals.parts or {}) do
      local sum = known_of(part)
      local news = { cost = less(part.cost, sum.cost), tokens = less(part.tokens, sum.tokens) }
      rest.cost, rest.tokens = less(rest.cost, news.cost), less(rest.tokens, news.tokens)
      charge_to(part, news)
    end
    charge_to(totals, rest)
  end

  local function charge_totals(reservation, totals)
    if not totals.cost and not totals.tokens then return end
    local payer = payer_of(reservation)
    local basis = reservation.is_metered and totals.cost == 0 and "metered" or "reported"
    local peak_ratio = reservation.has_waited
      and not peak.is_now(payer.provider)
      and policy.of_provider[payer.provider].peak_ratio
    reservation.reported = reservation.reported or {}
    charge_news(reservation.reported, totals, function(news)
      news.basis = basis
      charges.put(charges.row(payer, news, peak_ratio), reservation)
    end)
  end

  -- Charges the last totals; or without a cost, what is left of the estimate. No call may be in
  -- flight. Returns what `reports.take_late` needs, with the tokens that the rate should count.
  function reports.close(job, reservation, totals)
    charge_totals(reservation, totals)
    local payer, estimated = payer_of(reservation), nil
    if reservation.demand.cost and (not totals.cost or totals.is_partial) then
      estimated = reserving.estimate_left(reservation)
      if estimated > 0 or not reservation.used then
        charges.put(charges.row(payer, { cost = estimated, is_estimate = true }), reservation)
      end
    end
    charges.hand_over(reservation, job)
    reserving.release(reservation)
    return {
      payer = payer,
      estimated = estimated,
      reported = reservation.reported,
      tokens = totals.tokens or reservation.demand.tokens,
    }
  end

  -- For an execution that goes on.
  function reports.take(reservation, totals)
    charge_totals(reservation, totals)
    reserving.renew(reservation)
  end

  -- As a blocker: a cap that its job shares with others, and that their spending has passed.
  function reports.passed_cap(reservation)
    local lane, found = record.lane(reservation.lane), {}
    -- An agent that parks for its budget is stopped between two steps instead.
    if not (reservation.parks and reservation.parks.budget) then
      budget.check(found, lane.provider_scope, 0)
      budget.check(found, lane.tenant_scope, 0)
    end
    shares.check(found, reservation.demand.shares)
    for _, cap in ipairs(found) do
      if cap.spent > cap.limit then return cap end
    end
  end

  -- Replaces the charge of an execution whose end nobody saw by its true totals. They go to the
  -- payer and the day of that charge, though the job may have moved since.
  function reports.take_late(job, closed, totals)
    local function put(used) charges.put(charges.row(closed.payer, used), job) end
    local estimated = closed.estimated or 0
    if totals.cost and estimated > 0 then put({ cost = -estimated, is_estimate = true }) end
    charge_news(closed.reported or {}, totals, function(news)
      news.basis = totals.cost and "reported"
      put(news)
    end)
  end
end
