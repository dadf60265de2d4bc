-- Recording how executions ended, as jobs/settle describes it.
-- include jobs/running/executions
-- include jobs/waiting/fitness
-- include jobs/running/retries
-- include jobs/running/setback
-- include jobs/running/streaks

local settling = {}
do
  local MOST_READ_AHEAD = 100

  local function conclude(job, outcome)
    local state = outcome.state
    if outcome.session then sessions.keep(job, outcome.session) end
    if outcome.place or job.lt_place or job.lt_heard then branches.settle(job, outcome) end
    if outcome.journal then journal.settle(job, outcome.journal) end
    local goes_on = state == "put_back" or outcome.retry_in_ms or outcome.next_step
    if job.lt_stop and (goes_on or state == "canceled") then
      outcome.error = job.lt_stop_reason .. (outcome.remark or "")
      ending.finish(job, job.lt_stop, outcome)
    elseif goes_on and job.lt_damaged then
      ending.finish(
        job,
        "failed",
        { error = "its record in Redis was deleted or damaged", needs_person = true }
      )
    elseif outcome.next_step then
      retries.go_on_after_children(job, outcome)
    elseif outcome.is_parked then
      retries.park(job, outcome)
    elseif state == "put_back" then
      retries.put_back(job, outcome)
    elseif outcome.retry_in_ms then
      retries.retry(job, outcome)
    else
      ending.finish(job, state, outcome)
    end
    if job.lt_history and job.state ~= "waiting" then history.add_execution(job) end
  end

  local function charge_so_far(job, reservation, outcome)
    if not outcome.cost and not outcome.tokens then return end
    if reservation.batched and outcome.cost == 0 and outcome.tokens == 0 then return end
    reports.take(reservation, outcome)
    local max_cost = reservation.max_cost
    if max_cost and reserving.describe(reservation).spent > max_cost and not job.lt_stop then
      record.set(job, { lt_stop = "canceled", lt_stop_reason = "it passed its max_cost" })
    end
  end

  local function settle_in_time(reservation, outcome)
    local job = record.load_or_replace(
      outcome.job,
      reservation.lane,
      reservation.is_tracked and "tracking" or "running"
    )
    local other = reservation.refused_at and settling.other_refuser(job, reservation, outcome)
    streaks.observe(job, outcome, other or job.lane)
    local wanted = outcome.hold
    if wanted then
      troubles.place_hold(other or job.lane, wanted, "job " .. job.id, reservation.worker)
    end
    -- A poll that is put back is made again, unless a provider batch has handed its job back.
    outcome.back_at_ms = outcome.back_at_ms or reservation.back_at_ms
    local is_still_away = reservation.is_tracked and not reservation.back_at_ms
    if outcome.state == "tracking" or (outcome.state == "put_back" and is_still_away) then
      record.set(job, { lt_remote = outcome.remote })
      if outcome.journal then journal.settle(job, outcome.journal) end
      if outcome.state == "tracking" then charge_so_far(job, reservation, outcome) end
      executions.track(job, reservation, outcome.poll_in_ms or 0)
      return job.state
    end

    -- In the middle of a rollout, another worker may have the function.
    local may_pass_on = outcome.is_unimportable
      and not (job.lane.is_stock or reservation.is_tracked)
    if may_pass_on and fitness.has_untried(job, reservation.worker) then
      outcome.state, outcome.retry_in_ms = "put_back", nil
      record.set(job, { lt_tried = fitness.tried_by(job, reservation.worker) })
    end

    local verdict = not (wanted or outcome.is_at_cap) and outcome.state
    local is_down = wanted and wanted.kind == "outage" and not other
    if verdict == "unknown" or is_down then verdict = "failed" end
    local charged = executions.release(job, reservation, outcome, verdict)
    if outcome.state == "unknown" then
      executions.leave_open(job, job.lt_execution or "", charged)
    end
    if outcome.state ~= "put_back" then
      stats.time(job.lane.provider, "run", now_ms - (job.lt_started or now_ms))
    end
    conclude(job, outcome)
    return job.state
  end

  local function prepare_for_several(outcomes)
    local ids = {}
    for i = 1, math.min(#outcomes, MOST_READ_AHEAD) do
      ids[i] = outcomes[i].job
    end
    reservations.read_ahead(ids)
    gathered.begin()
  end

  function settling.record(outcomes, with_costs)
    local states = {}
    if outcomes[2] then prepare_for_several(outcomes) end
    for i = 1, #outcomes do
      local outcome = outcomes[i]
      for j = 1, outcome.calls and #outcome.calls or 0 do
        calls.settle(outcome.calls[j])
      end
      local reservation = reservations.find(outcome.job)
      local is_in_time = reservation and reservation.fence == outcome.execution
      if outcome.is_lost then
        states[i] = settling.settle_lost(is_in_time and reservation, outcome)
      elseif is_in_time then
        states[i] = settle_in_time(reservation, outcome)
      else
        states[i] = settling.settle_late(outcome)
      end
      -- A claim that follows must find the job as Redis has it, like any other.
      record.forget(outcome.job)
    end
    return with_costs and { states = states, costs = settling.costs_so_far(outcomes) } or states
  end

  -- What scopes_of gives for the provider that last refused a call, unless that is the job's own.
  function settling.other_refuser(job, reservation, outcome)
    local provider = reservation.refused_at
    local other = provider ~= job.lane.provider and scopes_of(provider, "default", job.lane.tenant)
    if outcome.needs and job.lt_handler then
      record.set(job, { ["lt_needs_at:" .. job.lt_handler] = other and other.provider_scope })
    end
    return other
  end

  -- The lease ran out first. The outcome still counts, unless a person or a newer execution has
  -- decided since; then it only corrects the cost.
  function settling.settle_late(outcome)
    local job = record.load(outcome.job)
    if not job then
      setback.book(outcome)
      return "absent"
    end
    setback.recall(job, outcome)
    local is_undecided = job.lt_lost == outcome.execution
      and (job.state == "unknown" or job.state == "waiting")
    local is_remote = is_undecided and outcome.state == "tracking"
    if not is_remote then
      local before = job.lt_spent or 0
      local was_open = executions.correct(job, outcome.execution, outcome)
      if not (was_open or (is_undecided and job.lt_corrected)) then return false end
      history.amend(job, outcome.execution, (job.lt_spent or 0) - before, outcome)
    end
    if not is_undecided then return false end

    if job.state == "waiting" then
      waiting.leave(job)
    else
      outcome.corrects = job.state
    end
    local stop = { lt_stop = job.lt_stop, lt_stop_reason = job.lt_stop_reason }
    ending.reopen(job)
    record.set(job, stop)
    if outcome.hold then troubles.place_hold(job.lane, outcome.hold, "job " .. job.id) end
    if is_remote then
      record.set(job, { lt_remote = outcome.remote })
      executions.attach(job, outcome.poll_in_ms)
    else
      conclude(job, outcome)
    end
    return job.state
  end

  -- Another worker of its host has found the execution dead. It has a `reservation` if its lease
  -- has yet to run out. A job that may be what kills its workers is left to become unknown.
  function settling.settle_lost(reservation, outcome)
    local job = record.load(outcome.job)
    if not job then return "absent" end
    local losses = (job.lt_losses or 0) + (reservation and 1 or 0)
    if losses > reservations.MOST_LOSSES then return false end
    if not reservation then return settling.settle_late(outcome) end
    if reservation.batched then return false end -- It is tracked when its lease runs out.
    record.set(job, { lt_losses = losses })
    branches.open(job)
    outcome.cost = reservations.cost_if_lost(reservation)
    return settle_in_time(reservation, outcome)
  end

  function settling.costs_so_far(outcomes)
    local costs = {}
    for _, outcome in ipairs(outcomes) do
      local job = record.load(outcome.job)
      if job and job.lt_spent then
        costs[job.id] =
          { lt_spent = job.lt_spent, lt_estimated = job.lt_estimated, lt_basis = job.lt_basis }
      end
    end
    return costs
  end
end
