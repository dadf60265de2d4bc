-- A job that is tracked because its calls are in provider batches.
--
-- It is polled only when they have all ended, or to be stopped. It asks nothing of its provider's
-- ordinary capacity, so it gives back the rate of its launch, and its slots do not count.
-- include admission/rules
-- include jobs/money/calls
-- include jobs/waiting/lines

local batched = {}
do
  local NEVER_MS = 365 * 86400000

  local function give_up_slots(job, reservation)
    local lane, demand = job.lane, reservation.demand
    reservation.is_slotless = true
    concurrency.count_batched(lane, 1)
    rate.spend("rate", lane.provider, -1)
    rate.spend("tokens", lane.provider, -demand.tokens)
    demand.tokens = 0
    reservation.reported = nil -- What its run has reported stands, whatever its poll reports.
    breaker.observe(lane.provider, job.id) -- Its answer is too far off to serve as a probe.
    lines.open(lane.tenant_scope, lane.account_scope)
    wake_workers()
  end

  -- Returns how long it is until its poll. The caller saves the reservation.
  function batched.track(job, reservation)
    if not reservation.is_slotless then give_up_slots(job, reservation) end
    if calls.outlast_lease(reservation) then return NEVER_MS end
    if not job.lt_answers then
      record.set(job, { lt_answers = '- {"unknown": "the record of its call in Redis was lost"}' })
    end
    return 0
  end

  function batched.release(job, reservation)
    if reservation.is_slotless then concurrency.count_batched(job.lane, -1) end
    record.set(job, { lt_answers = false })
  end
end
