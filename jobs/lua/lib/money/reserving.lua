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
    if not reservation.calls then return total end
    for _, open in pairs(reservation.calls) do
      total = total + open.bound
    end
    return total
  end

  -- What is left of the launch estimate, after what the execution has been charged.
  function reserving.estimate_left(reservation)
    local spent = (reservation.used or NONE).cost or 0
    local left = (reservation.demand.cost or 0) - spent - in_flight(reservation)
    return left > 0 and left or 0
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

  local function add(reservation, provider, amount)
    local shared = reservation.demand.shares
    budget.reserve(provider, record.lane(reservation.lane).tenant, amount)
    if shared then shares.add(shared, "reserved", amount) end
  end

  local function take(reservation, provider, amount)
    reservation.held[provider] = (reservation.held[provider] or 0) + amount
    add(reservation, provider, amount)
  end

  function reserving.release(reservation)
    for provider, amount in pairs(reservation.held) do
      reservation.held[provider] = nil
      add(reservation, provider, -amount)
    end
  end

  -- For a reservation that holds nothing.
  function reserving.begin(reservation)
    local unspent = reserving.estimate_left(reservation)
    if unspent > 0 then take(reservation, record.lane(reservation.lane).provider, unspent) end
    if not reservation.calls then return end
    for _, open in pairs(reservation.calls) do
      take(reservation, open.provider, open.bound)
    end
  end

  -- Follows any change of an execution's charges or calls.
  function reserving.renew(reservation)
    reserving.release(reservation)
    reserving.begin(reservation)
  end
end
