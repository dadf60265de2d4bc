-- The money that a reservation holds, which it keeps in `held` for each provider.
--
-- At each provider that is the bounds of its calls in flight. At the job's own, it is also what is
-- left of the launch estimate, which is the first part of what a job spends and not an extra.
-- Whoever changes a reservation here saves it afterwards.
-- include admission/budget
-- include admission/shares
-- include jobs/records/record

local reserving = {}
do
  local NONE = {}

  local function in_flight(reservation)
    local total = 0
    for _, open in pairs(reservation.calls or NONE) do
      total = total + open.bound
    end
    return total
  end

  -- What is left of the launch estimate, after what the execution has been charged.
  function reserving.estimate_left(reservation)
    local spent = (reservation.used or NONE).cost or 0
    return math.max(0, (reservation.demand.cost or 0) - spent - in_flight(reservation))
  end

  -- `spent` is all that counts against its max_cost, if it has one.
  function reserving.describe(reservation)
    local bounds, unspent = in_flight(reservation), reserving.estimate_left(reservation)
    return {
      provider = record.lane(reservation.lane).provider,
      spent = (reservation.spent_before or 0) + ((reservation.used or NONE).cost or 0),
      reserved = bounds + unspent,
      in_flight = bounds,
      unspent = unspent,
    }
  end

  local function add(reservation, sign)
    local tenant, shared = record.lane(reservation.lane).tenant, reservation.demand.shares
    for provider, amount in pairs(reservation.held) do
      budget.reserve(provider, tenant, sign * amount)
      if shared then shares.add(shared, "reserved", sign * amount) end
    end
  end

  function reserving.release(reservation)
    add(reservation, -1)
    reservation.held = {}
  end

  -- Follows the start of an execution, and any change of its charges or calls.
  function reserving.renew(reservation)
    reserving.release(reservation)
    local held, unspent = reservation.held, reserving.estimate_left(reservation)
    if unspent > 0 then held[record.lane(reservation.lane).provider] = unspent end
    for _, open in pairs(reservation.calls or NONE) do
      held[open.provider] = (held[open.provider] or 0) + open.bound
    end
    add(reservation, 1)
  end
end
