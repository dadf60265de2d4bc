-- What a job holds while it is under way, and the lease that keeps it.
--
-- A reservation is stored apart from its job, so that it is given back even if the job's record is
-- lost. Its `fence` is the id of the one execution whose writes count.
-- include admission/policy
-- include store/gathered

local reservations = {}
do
  local known = per_run(function(id) return call("HGET", KEY.RESERVATIONS, id) end)

  -- Reads in one command those that are about to be asked for.
  function reservations.read_ahead(ids)
    gathered.flush()
    local found = call("HMGET", KEY.RESERVATIONS, unpack(ids))
    for i = 1, #ids do
      known[ids[i]] = found[i]
    end
  end

  function reservations.find(id)
    local json = known[id]
    return json and cjson.decode(json)
  end

  function reservations.save(id, reservation)
    known[id] = cjson.encode(reservation)
    gathered.write("HSET", KEY.RESERVATIONS, id, known[id])
  end

  function reservations.lease(id)
    gathered.write("ZADD", KEY.LEASES, DIGITS[now_ms + policy.lease_ms], id)
  end

  function reservations.end_lease(id) gathered.write("ZREM", KEY.LEASES, id) end

  function reservations.delete(id)
    known[id] = false
    gathered.write("HDEL", KEY.RESERVATIONS, id)
    reservations.end_lease(id)
  end

  reservations.MOST_LOSSES = 4 -- of its workers, after which a job still goes on by itself

  -- A job that is one model call does nothing before that is admitted, unless Redis has forgotten.
  local function has_done_nothing(reservation, job)
    if not reservation.is_model_call or reservation.calls then return false end
    return (job.lt_started or 0) * 1000 >= (tonumber(call("HGET", KEY.SETBACK, "at_us")) or 0)
  end

  -- The state that a job takes if its lease runs out. An idempotent one runs again, but one that
  -- takes its worker down every time stops at the fifth.
  function reservations.state_if_lost(reservation, job)
    if
      not (reservation.idempotent or has_done_nothing(reservation, job))
      or job.lt_damaged
      or (job.lt_losses or 0) >= reservations.MOST_LOSSES
    then
      return "unknown"
    end
    return job.lt_stop or "waiting"
  end

  -- A metered job pays through its calls, so its estimate is not charged as well.
  function reservations.cost_if_lost(reservation)
    return reservation.is_metered and ((reservation.reported or {}).cost or 0) or nil
  end

  -- Whether the sweeps, which end such leases, have stopped. `swept_ms` is the time of the last.
  function reservations.is_unswept(swept_ms)
    return now_ms - (tonumber(swept_ms) or 0) > math.min(2500, policy.lease_ms / 2)
  end
end
