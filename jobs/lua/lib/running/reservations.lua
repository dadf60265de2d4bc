-- What a job holds while it is under way, and the lease that keeps it.
--
-- A reservation is stored apart from its job, so that it is given back even if the job's record is
-- lost. Its `fence` is the id of the one execution whose writes count.
-- include admission/policy

local reservations = {}
on_first_use(reservations, function()
  function reservations.find(id)
    local json = call("HGET", KEY.RESERVATIONS, id)
    return json and cjson.decode(json)
  end

  function reservations.save(id, reservation)
    call("HSET", KEY.RESERVATIONS, id, cjson.encode(reservation))
  end

  function reservations.lease(id) call("ZADD", KEY.LEASES, digits(now_ms + policy.lease_ms), id) end

  -- The state that a job takes if its lease runs out. An idempotent one runs again, but one that
  -- takes its worker down every time stops at the fifth.
  function reservations.state_if_lost(reservation, job)
    if not reservation.idempotent or job.lt_damaged or (job.lt_losses or 0) >= 4 then
      return "unknown"
    end
    return job.lt_stop or "waiting"
  end

  -- Whether the sweeps, which end such leases, have stopped. `swept_ms` is the time of the last.
  function reservations.is_unswept(swept_ms)
    return now_ms - (tonumber(swept_ms) or 0) > math.min(2500, policy.lease_ms / 2)
  end
end)
