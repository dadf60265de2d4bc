-- An execution from its start to the moment that it gives back what it held.
-- include jobs/money/calls
-- include jobs/money/reports
-- include jobs/running/batched
-- include jobs/running/ending
-- include jobs/running/polls
-- include jobs/running/reservations

local executions = {}
do
  local OF_AN_EARLIER_RUN = { "lt_lost", "lt_heard", "lt_peak_price", "lt_needs", "lt_parked" }

  local function reserve_for(job, demand, execution, worker)
    local handler, max_cost = record.handler(job), record.max_cost(job)
    local reservation = {
      lane = job.lane.name,
      demand = demand,
      held = {},
      launch = execution,
      fence = execution,
      worker = worker,
      day = budget.today(),
      handler = job.lt_handler,
      parks = handler.parks,
      max_cost = max_cost,
      spent_before = max_cost and record.spent_since_asked(job),
      is_metered = policy.limits[job.lane.provider_scope].is_metered
          and not (job.lane.is_stock or handler.is_remote)
        or nil,
      is_model_call = handler.is_model_call,
      idempotent = job.lt_idempotent == "1"
        or (not job.lt_idempotent and handler.idempotent)
        or nil,
    }
    if demand.cost then reserving.begin(reservation) end
    rq.begin_execution(job.lane.name, job.id, execution, worker)
    return reservation
  end

  function executions.start(job, demand, execution, worker)
    local lane = job.lane
    local waited_ms = (now_us - (job.lt_seq or now_us)) / 1000
    local has_peaks = peak.applies(lane.provider)
    local is_peak = has_peaks and peak.is_now(lane.provider)
    local has_waited = has_peaks
      and not is_peak
      and not lane.allow_peak
      and peak.was_since(lane.provider, waited_ms > 0 and now_ms - waited_ms or now_ms)
    turns.send_to_back(lane)
    waiting.leave(job)
    -- Stock RQ has had the job: as its producer, or as a worker that found it in our lane.
    if lane.is_stock or job.status ~= "queued" then ending.reopen(job) end
    -- A run from the top asks for its children anew. One that goes on in a session does not.
    if job.lt_spawned and not job.lt_resumes then record.set(job, { lt_spawned = false }) end
    rules.admit(lane, demand, job.id)
    local reservation = reserve_for(job, demand, execution, worker)
    reservation.has_waited = has_waited or nil
    reservations.save(job.id, reservation)
    reservations.lease(job.id)
    record.clear(job, OF_AN_EARLIER_RUN)
    record.move(job, "running", {
      started_at = rq.now(),
      worker_name = worker,
      lt_started = now_ms,
      lt_execution = execution,
      lt_attempts = (job.lt_attempts or 0) + 1,
      lt_peak_price = is_peak and 1 or nil,
    })
    stats.count(lane.provider, "launched")
    stats.time(lane.provider, "wait", waited_ms)
    events.publish("started", job)
  end

  local function leave_calls(job, reservation)
    local left = {}
    for id in pairs(reservation.calls) do
      calls.leave(id, reservation, left)
    end
    if left[1] then record.set(job, { lt_left_calls = table.concat(left, " ") }) end
  end

  -- Gives back all that the job held and charges what it used, or else its estimate.
  -- `used` has cost and tokens; `verdict` is for the breaker. Returns the charge.
  function executions.release(job, reservation, used, verdict)
    local lane, demand = job.lane, reservation.demand
    policy.fetch(lane, job.lt_handler)
    if reservation.calls then leave_calls(job, reservation) end
    if reservation.batched then batched.release(job, reservation) end
    local charged = reports.close(job, reservation, used)
    reservations.delete(job.id)
    if reservation.is_tracked then
      concurrency.release("tracking:" .. lane.provider)
      polls.remove(lane.provider, job.id)
      deadlines.forget(job.id)
    end
    rq.end_execution(lane.name, job.id, reservation.launch, reservation.worker)

    rules.release(lane, demand)
    rate.spend("tokens", lane.provider, charged.tokens - demand.tokens)
    -- A provider batch is slow on purpose.
    local took_ms = not reservation.is_slotless and now_ms - (job.lt_started or now_ms)
    breaker.observe(lane.provider, job.id, verdict, took_ms)

    lines.open(lane.tenant_scope, lane.account_scope, unpack(demand.locks))
    -- A line for a shared cap is never closed, so a claim will find what this has freed.
    if demand.shares then wake_workers() end
    return charged
  end

  -- A remote job keeps its reservation between polls, but has no lease and no worker.
  function executions.track(job, reservation, poll_in_ms)
    if not reservation.is_tracked then concurrency.take("tracking:" .. job.lane.provider) end
    -- A metered job is tracked only for a provider batch, even if Redis has forgotten its call.
    -- So is one that may call other providers, which no remote job does.
    if reservation.is_metered or reservation.demand.others then
      reservation.batched = reservation.batched or {}
    end
    if reservation.batched then poll_in_ms = batched.track(job, reservation) end
    reservation.fence, reservation.is_tracked = nil, true
    reservations.save(job.id, reservation)
    reservations.end_lease(job.id)
    local poll_at_ms = job.lt_stop and now_ms or now_ms + poll_in_ms
    polls.schedule(job.lane.provider, job.id, poll_at_ms)
    if job.lt_deadline then deadlines.watch(job) end
    if job.state ~= "tracking" then record.move(job, "tracking", {}) end
    -- Whoever makes an earlier poll learns of this one then.
    if polls.first(job.lane.provider) == job.id then wake_workers() end
  end

  function executions.start_poll(id, reservation, execution)
    reservation.fence = execution
    reservations.save(id, reservation)
    reservations.lease(id)
  end

  -- Asks the execution, or the next poll, to end the job as "canceled" or "expired". A poll needs a
  -- free slot, and a provider batch would bill until then, so a job that waits for one ends here.
  function executions.request_stop(job, state, reason)
    if job.lt_stop then return end
    local reservation = job.state == "tracking" and reservations.find(job.id) or {}
    if reservation.batched and not reservation.fence and calls.outlast_lease(reservation) then
      executions.release(job, reservation, { cost = 0, tokens = 0 }, state)
      return ending.finish(job, state, { error = reason })
    end
    record.set(job, { lt_stop = state, lt_stop_reason = reason })
    if job.state == "tracking" then
      polls.hasten(job.lane.provider, job.id)
      wake_workers()
    else
      rq.tell_worker(job.worker_name, { command = "stop-job", job_id = job.id })
    end
  end

  -- The charge of an execution whose end nobody saw stays open to correction, once.
  local function charge_field(execution) return "lt_charge:" .. execution end

  function executions.leave_open(job, execution, charged)
    record.set(job, { [charge_field(execution)] = cjson.encode(charged) })
  end

  function executions.correct(job, execution, used)
    if not job[charge_field(execution)] then return false end
    local _, charged = pcall(cjson.decode, job[charge_field(execution)])
    record.set(job, { [charge_field(execution)] = false })
    local payer = type(charged) == "table" and charged.tokens and charged.payer
    if not payer then return true end -- damaged, so it stands
    reports.take_late(job, charged, used)
    local lane = scopes_of(payer.provider, payer.account, payer.tenant)
    if used.tokens then rate.spend("tokens", lane.provider, used.tokens - charged.tokens) end
    waiting.reconsider(lane.tenant_scope)
    waiting.reconsider(lane.provider_scope)
    return true
  end

  -- Takes up a job that turned out to be with its provider. That starts nothing, so no rule is
  -- asked; its charge becomes a reservation again.
  function executions.attach(job, poll_in_ms)
    local demand, execution = record.demand(job), job.lt_execution or "attached"
    executions.correct(job, execution, { cost = 0 })
    rules.occupy(job.lane, demand)
    executions.track(job, reserve_for(job, demand, execution, job.worker_name or ""), poll_in_ms)
  end

  -- A lease ran out.
  function executions.lose(id)
    local reservation = reservations.find(id)
    if not reservation then return reservations.end_lease(id) end
    local job = record.load_or_replace(
      id,
      reservation.lane,
      reservation.is_tracked and "tracking" or "running"
    )
    if job.state == "tracking" or reservation.batched or calls.outlast_lease(reservation) then
      return executions.track(job, reservation, 0)
    end

    local used = { cost = reservations.cost_if_lost(reservation) }
    local state = reservations.state_if_lost(reservation, job)
    local charged = executions.release(job, reservation, used, state == "unknown" and "failed")
    executions.leave_open(job, reservation.fence, charged)
    branches.open(job)
    record.set(job, { lt_lost = reservation.fence, lt_losses = (job.lt_losses or 0) + 1 })
    local error = "worker "
      .. reservation.worker
      .. " fell silent, so the job may or may not have run"
    history.add_execution(job, { state = "unknown", error = error })
    if state == "unknown" then
      ending.finish(job, "unknown", { error = error })
    elseif state ~= "waiting" then
      ending.finish(job, state, { error = job.lt_stop_reason })
    else
      waiting.enter(job, {}, true)
    end
  end
end
