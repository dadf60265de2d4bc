-- Finds the job that should start next, clearing away what stands in front of it.
-- include jobs/relatives/batches
-- include jobs/running/executions
-- include jobs/waiting/fitness

local candidates = {}
do
  -- Bounds the clearing that one claim does. What is left makes the worker ask again at once.
  local MOST_CLEARINGS = 20
  local MOST_OPEN_LINES = "64"

  local clearings_left
  -- With clearing left undone, jobs of up to this priority may yet be hidden at these providers.
  local hidden_priority, is_unclear = nil, per_run()

  at_start(function()
    candidates.wait_us, candidates.waits_for_token = nil, false
    clearings_left, hidden_priority = MOST_CLEARINGS, -math.huge
  end)

  function candidates.look_again_in(wait_us)
    if wait_us and (not candidates.wait_us or wait_us < candidates.wait_us) then
      candidates.wait_us = wait_us
    end
  end

  local function must_wait(blockers)
    if not blockers[1] then return false end
    candidates.look_again_in(rules.wait_us(blockers))
    if blockers[1].is_brief and blockers[1].wait_us then candidates.waits_for_token = true end
    return true
  end

  local function cleared_one()
    clearings_left = clearings_left - 1
    if clearings_left <= 0 then candidates.look_again_in(0) end
    return clearings_left > 0
  end

  local function leave_unclear(provider, priority)
    hidden_priority, is_unclear[provider] = math.max(hidden_priority, priority), true
    candidates.look_again_in(0)
  end

  function candidates.may_hide_better(candidate)
    local lane = candidate.job.lane
    return lane.priority < hidden_priority or is_unclear[lane.provider]
  end

  -- What keeps this one job from starting here. It `is_for_this_worker` if others may run the job.
  local function obstacle(job, demand)
    local lack = (job.lt_tried or next(request.skip))
      and fitness.lack(job, request.worker, request.skip)
    if lack then
      return { code = "no_worker", scope = "unable:" .. lack, is_for_this_worker = true }
    end
    if job.lt_resumes and job.lt_host ~= request.host then
      local scope = "host:" .. redis.sha1hex(job.lt_host or ""):sub(1, 8)
      return { code = "host", scope = scope, is_for_this_worker = true }
    end
    for i = 1, demand.others and #demand.others or 0 do
      local provider = demand.others[i]
      if hold.find(workers.scope(request.worker, provider)) then
        return { code = "no_worker", scope = "unable:" .. provider, is_for_this_worker = true }
      end
    end
    local blocker = rules.check_job({}, demand)[1]
    if blocker and blocker.is_of_other then
      -- The scope's own lines are closed and opened for that provider's lanes, so this is apart.
      candidates.look_again_in(blocker.wait_us)
      return { code = blocker.code, scope = "other:" .. blocker.scope }
    end
    local batch = blocker and blocker.needs_person and blocker.scope:match("^batch:(.*)")
    if batch then batches.note_spent(batch, blocker) end
    return blocker
  end

  -- The job whose family has used up its max_cost, if that is the blocker. Waiting cannot help
  -- then.
  local function spender_of(blocker)
    return blocker.needs_person and blocker.scope:match("^family:(.*)")
  end

  -- Returns a candidate; or moves the head or the whole lane out of the way, and may say why.
  local function judge_head(lane)
    local id, seq = lanes.head(lane)
    if not id then return lanes.review(lane) end
    local job = record.load_or_replace(id, lane.name, "waiting")
    job.lt_seq, job.lt_due = seq, nil
    rules.read_ahead(lane, job.lt_handler)

    if job.state ~= "waiting" then
      lanes.remove(job)
      return nil
    elseif job.lt_damaged then
      return ending.finish_waiting(
        job,
        "failed",
        "its record in Redis was deleted or damaged",
        true
      )
    elseif job.status == "canceled" then
      return ending.finish_waiting(job, "canceled", "canceled through RQ")
    elseif job.lt_deadline and job.lt_deadline <= now_ms then
      return ending.expire(job)
    elseif waiting.follow(job) then
      -- Its new lane may be one that this claim has passed.
      return leave_unclear(job.lane.provider, lane.priority)
    end

    local demand = record.demand(job)
    local blocker = lanes.blocker(job, demand)
    if blocker then
      lanes.stand(lane, blocker)
      -- The job may have been sent ahead by a lock's line, which must then send another.
      for _, lock in ipairs(demand.locks) do
        if not concurrency.is_full(lock) then lines.open(lock) end
      end
      return nil, blocker
    end
    blocker = obstacle(job, demand)
    if not blocker then return { job = job, demand = demand } end
    if spender_of(blocker) then
      local error = "not started, since job %s and its children have used up their max_cost"
      return ending.finish_waiting(job, "failed", error:format(spender_of(blocker)), true)
    end
    if blocker.is_for_this_worker then wake_workers(true) end
    waiting.set_aside(job, blocker)
  end

  -- These two send the front of a scope's line on to the ready lanes. They return whether this
  -- line has no more to give for now, and then whether it stays open.
  local function send_lane(lane, scope)
    local candidate, blocker = judge_head(lane)
    if candidate then lanes.stand(lane, lines.AHEAD) end
    return candidate or (blocker and places.of(lane.name).scope == scope)
  end

  local function send_job(member, seq, scope)
    local is_lock, full = scope:find("^lock:"), {}
    if is_lock then concurrency.check(full, scope) end
    if full[1] then
      lines.put(member, full[1], seq)
      return true
    end
    -- Other workers may be able to run it, and nobody says when a shared cap has room.
    local job = waiting.job_of(member)
    local found = obstacle(job, record.demand(job))
    if found and (found.is_for_this_worker or found.scope == scope) and not spender_of(found) then
      return true, true
    end
    waiting.recall(job, is_lock and lines.AHEAD)
    if judge_head(job.lane) then return true, not is_lock end
    if is_lock then lines.open(scope) end
    return false
  end

  local function send_ahead(prefix, scope)
    repeat
      local member, seq = lines.first(prefix, scope)
      if not member then return end
      local lane, id = lines.parse(member)
      if clearings_left <= 0 then return leave_unclear(lane.provider, lane.priority) end
      local is_done, stays_open
      if id then
        is_done, stays_open = send_job(member, seq, scope)
      else
        is_done = send_lane(lane, scope)
      end
      -- Every claim comes by a line that stays open, so that must not use up its clearings.
      if not stays_open then cleared_one() end
    until is_done
  end

  local function best_at(prefix)
    while true do
      -- A lane that is cleared away may open the lines behind it, so they come first each time.
      local open = lines.open_at(prefix, MOST_OPEN_LINES)
      for i = 1, #open do
        send_ahead(prefix, open[i])
      end
      local name, seq = lines.first(prefix, lines.READY.scope)
      if not name then return candidates.look_again_in(lines.next_opening_us(prefix)) end
      local lane = record.lane(name)
      local _, head_seq = lanes.head(lane)
      if head_seq == seq then
        local candidate = judge_head(lane)
        if candidate then return candidate end
      else
        lanes.review(lane)
      end
      if not cleared_one() then return leave_unclear(lane.provider, lane.priority) end
    end
  end

  -- Stock producers write to their queue without us, so it is judged as it stands.
  local function best_of_stock(lane)
    local is_passed = {}
    repeat
      local id = rq.head(lane.name)
      if not id or is_passed[id] then return nil end
      local job = rq.load_pushed(id, lane.name)
      if job and reservations.find(id) then
        -- Enqueued again while it runs: it gets its next run when this one is over.
        rq.push(lane.name, rq.pop(lane.name))
        is_passed[id] = true
      elseif job and job.origin == lane.name and job.status == "queued" and job.data then
        job.lt_seq = rq.parse_us(job.enqueued_at) or now_us
        local demand = record.demand(job)
        if must_wait({ lanes.tenant_blocker(job, demand) }) then return nil end
        return { job = job, demand = demand }
      else
        rq.pop(lane.name)
      end
    until not cleared_one()
  end

  function candidates.better(one, other)
    if not one or not other then return one or other end
    return turns.goes_before(one.job, other.job) and one or other
  end

  -- While a claim fills its slots no job arrives, so what was empty stays so.
  local had_stock_jobs = per_run(
    function(provider)
      return not absent[rq.key("queue", provider)]
        and (request.providers or record.has_stock(provider))
        and rq.head(provider)
    end
  )
  -- The prefixes of a provider's lines, each only if it has any.
  local prefixes_in_use = per_run(function(provider)
    local plain, exempt = lines.prefixes(provider)
    return { plain = lines.exist_at(plain) and plain, exempt = lines.exist_at(exempt) and exempt }
  end)

  local is_in_peak = per_run(function(provider)
    local found = {}
    peak.check(found, provider)
    return must_wait(found)
  end)

  -- Its second answer is true if the provider has no jobs, so that it need not be asked again.
  function candidates.best(provider)
    local stock = had_stock_jobs[provider] and rq.head(provider) and record.lane(provider)
    local plain, exempt = prefixes_in_use[provider].plain, prefixes_in_use[provider].exempt
    if not (stock or plain or exempt) then return nil, true end
    if must_wait(rules.check_provider({}, provider)) then return nil end

    local best = exempt and best_at(exempt) or nil
    if plain and not is_in_peak[provider] then best = candidates.better(best, best_at(plain)) end
    if stock and not must_wait(rules.check_account({}, stock)) then
      best = candidates.better(best, best_of_stock(stock))
    end
    if is_unclear[provider] then return nil end
    if best and not must_wait(rules.check_turn({}, best.job.lane, best.demand)) then return best end
  end
end
