-- A job's record: RQ's hash, with our own fields beside RQ's under the prefix lt_.
-- A field is stored only when it has a value, which keeps a small job in Redis's compact encoding.
-- include admission/concurrency
-- include admission/policy
-- include admission/scopes
-- include store/counts
-- include jobs/records/at_risk
-- include jobs/records/indexes
-- include jobs/rq/rq

local record = {}
do
  local IS_NUMBER = {
    lt_seq = true,
    lt_attempts = true,
    lt_failures = true,
    lt_losses = true,
    lt_put_backs = true,
    lt_parks = true,
    lt_cost = true,
    lt_tokens = true,
    lt_due = true,
    lt_deadline = true,
    lt_peak_from = true,
    lt_entered = true,
    lt_started = true,
    lt_spent = true,
    lt_estimated = true,
    lt_saved = true,
    lt_used_tokens = true,
    lt_calls = true,
    lt_replayed = true,
    lt_replay_saved = true,
    lt_max_cost = true,
    lt_spent_before = true,
    lt_needs = true,
    lt_not_before = true,
    lt_children = true,
    lt_spawned = true,
    lt_descendants = true,
    lt_depth = true,
    lt_stage = true,
    lt_stage_from = true,
    lt_stage_to = true,
  }
  record.IS_NUMBER = IS_NUMBER
  local JOB = rq.key("job", "")
  local IS_STOP = { canceled = true, expired = true }
  local IS_ACTIVE = { running = true, tracking = true }
  local IS_OPEN = { waiting = true, running = true, tracking = true }

  -- A lane is PROVIDER.ACCOUNT.TENANT.PRIORITY, with ".peak" if its jobs may start in a peak.
  -- The queue named just PROVIDER is the lane of stock RQ producers.
  local lane_named = cached(function(name)
    local provider, account, tenant, priority, rest =
      name:match("^([%w_-]+)%.([%w_-]+)%.([%w_-]+)%.(-?%d+)(.*)$")
    local lane = scopes_of(provider or name, account or "default", tenant or "default")
    lane.name, lane.is_stock = name, not provider
    lane.priority, lane.allow_peak = tonumber(priority) or 0, rest == ".peak"
    -- The names under which waiting/lines.lua and waiting/backlog.lua keep it.
    lane.line_prefix = lane.provider .. (lane.allow_peak and ".peak" or "")
    lane.backlog_name = lane.provider
      .. "."
      .. lane.account
      .. (lane.allow_peak and ".peak" or ".offpeak")
    return lane
  end)

  function record.lane(name) return lane_named[name] end

  -- Whether the queue named after a provider is ours to serve. RQ's own queue "default" is left
  -- alone unless the policy or the worker names it.
  function record.has_stock(provider) return policy.of_provider[provider].is_listed end

  -- These two drop the values that would make a script or a reader fail, and note that there were
  -- some.
  local function parse(flat)
    -- Lua builds a table anew each time that it doubles, so this makes room for the usual fields.
    -- stylua: ignore
    local job = {
      id = nil, lane = nil, state = nil, indexed_lane = nil, indexed_handler = nil, origin = nil,
      data = nil, description = nil, status = nil, timeout = nil, created_at = nil, enqueued_at = nil,
      started_at = nil, worker_name = nil, lt_state = nil, lt_seq = nil, lt_handler = nil,
    }
    for i = 1, #flat, 2 do
      local field, value = flat[i], flat[i + 1]
      if IS_NUMBER[field] then
        value = tonumber(value)
        if value and value - value == 0 then
          value = value - value % 1
        else
          value, job.is_corrupt = nil, true
        end
      end
      job[field] = value
    end
    return job
  end

  local function screen(job)
    if job.lt_stop and not (IS_STOP[job.lt_stop] and job.lt_stop_reason) then
      job.lt_stop, job.is_corrupt = nil, true
    end
    if rq.status_of(job.lt_state) then return end
    job.lt_state = nil -- as in a stock job that we have not met
    if not job.lane.is_stock then
      job.lt_state, job.is_corrupt = rq.state_of(job.status), true
    end
  end

  -- A batch is an RQ group, but a stock job's group is its producer's own affair.
  local function note_batch(job)
    job.batch = not job.lane.is_stock and job.group_id ~= "" and job.group_id or nil
  end

  -- A job by its id; false if its hash is gone or is no job.
  local loaded = per_run(function(id)
    local flat = redis.pcall("HGETALL", JOB .. id)
    local job = flat[1] and parse(flat)
    if not job or not job.origin then return nil end
    job.id, job.lane = id, lane_named[job.origin]
    screen(job)
    note_batch(job)
    indexes.note(job)
    job.state = job.lt_state
    -- RQ moves stock jobs without telling us, so its status is the truth unless we hold the job.
    if job.lane.is_stock and not IS_ACTIVE[job.state] and job.status ~= rq.status_of(job.state) then
      job.state = rq.state_of(job.status)
    end
    return job
  end)

  function record.load(id) return loaded[id] end

  function record.forget(id) loaded[id] = nil end

  function record.reload(id)
    loaded[id] = nil
    return loaded[id]
  end

  -- Growing a list takes longer than filling it, so these serve every write.
  local written, deleted = {}, {}

  -- Writes fields; false deletes one. A write must not bring back a record that was deleted.
  function record.set(job, fields)
    local writes, deletions = 0, 0
    for field, value in pairs(fields) do
      if value then
        writes = writes + 2
        written[writes - 1], job[field] = field, value
        written[writes] = IS_NUMBER[field] and value % 1 == 0 and DIGITS[value] or value
      elseif job[field] then
        deletions = deletions + 1
        deleted[deletions], job[field] = field, nil
      end
    end
    if job.is_deleted then return end
    local key = JOB .. job.id
    if writes > 0 then call("HSET", key, unpack(written, 1, writes)) end
    if deletions > 0 then call("HDEL", key, unpack(deleted, 1, deletions)) end
  end

  -- Deletes those of a list of fields that the job has. As a rule it has none.
  function record.clear(job, names)
    local fields
    for i = 1, #names do
      if job[names[i]] then
        fields = fields or {}
        fields[names[i]] = false
      end
    end
    if fields then record.set(job, fields) end
  end

  function record.create(id, lane_name)
    local job = { id = id, lane = record.lane(lane_name) }
    loaded[id] = job
    return job
  end

  -- For a job that we know to be in a lane and a state. If its record was deleted or overwritten,
  -- a stand-in takes its place, so that the job can still end with a receipt.
  function record.load_or_replace(id, lane_name, state)
    local found = loaded[id] or {}
    -- A producer may enqueue a running stock job again, on another queue.
    local is_moved = found.lane and found.lane.is_stock and record.lane(lane_name).is_stock
    if is_moved then found.lane = record.lane(lane_name) end
    if (found.origin == lane_name or is_moved) and found.data and not found.is_corrupt then
      found.lt_state = found.lt_state or state
      return found
    end
    local fields = {
      origin = lane_name,
      data = "",
      description = "(damaged record)",
      created_at = rq.now(),
      lt_state = state,
      lt_damaged = 1,
    }
    -- What a receipt needs to find its way, and the counts to stay right.
    local SALVAGED = {
      "description",
      "lt_origin",
      "lt_batch",
      "group_id",
      "lt_key",
      "lt_given_key",
      "lt_metadata",
      "lt_handler",
      "lt_pool",
      "lt_place",
      "lt_review",
      "lt_replies_to",
      "lt_parent",
      "lt_borrowers",
      "lt_attempts",
      "lt_spent",
      "lt_history",
      "lt_charges",
    }
    for _, field in ipairs(SALVAGED) do
      fields[field] = found[field] or fields[field]
    end
    -- Its relatives must still hear how it ends.
    local children = call("LLEN", KEY.CHILDREN .. id)
    fields.lt_children = children > 0 and children or nil
    fields.lt_has_waiters = call("EXISTS", KEY.WAITERS .. id) == 1 and 1 or nil
    call("DEL", rq.key("job", id))
    local job = record.create(id, lane_name)
    record.set(job, fields)
    note_batch(job)
    indexes.note(job)
    job.state = state
    return job
  end

  local index_of = cached(function(state) return KEY.JOBS .. state end)
  function record.index(state) return index_of[state] end

  -- Changes the state, here and for RQ, and writes further fields in the same step.
  function record.move(job, state, fields)
    if job.lt_state then
      gathered.write("ZREM", index_of[job.lt_state], job.id)
      indexes.remove(job, job.lt_state)
    end
    if job.lt_pool or fields.lt_pool then
      local change = (IS_OPEN[state] and 1 or 0) - (IS_OPEN[job.lt_state or ""] and 1 or 0)
      counts.add(KEY.POOLED, job.lt_handler or fields.lt_handler, change)
    end
    local by_ms = fields.lt_by or job.lt_by
    by_ms = by_ms and tonumber(by_ms)
    if (by_ms or job.lt_damaged) and not IS_OPEN[state] then
      at_risk.forget(job.id)
    elseif by_ms and not IS_OPEN[job.lt_state or ""] then
      at_risk.watch(job.id, by_ms)
    end
    fields.lt_state, fields.status = state, fields.status or rq.status_of(state)
    record.set(job, fields)
    note_batch(job)
    job.state = state
    -- Waiting stock jobs come and go unseen, so they are listed from their queue instead.
    if state ~= "waiting" or not job.lane.is_stock then
      local since_us = DIGITS[state == "waiting" and fields.lt_seq or now_us]
      gathered.write("ZADD", index_of[state], since_us, job.id)
      indexes.add(job, state, since_us)
    end
  end

  -- Gives a job that is in no lane at the moment another lane, handler or pool.
  function record.reassign(job, fields)
    local is_open = IS_OPEN[job.state or ""]
    if is_open and job.lt_pool then counts.add(KEY.POOLED, job.lt_handler, -1) end
    record.set(job, fields)
    if is_open and job.lt_pool then counts.add(KEY.POOLED, job.lt_handler, 1) end
    job.lane = record.lane(job.origin)
  end

  local NO_HANDLER = {}

  function record.handler(job)
    return job.lt_handler and policy.entry("handler:" .. job.lt_handler) or NO_HANDLER
  end

  function record.max_cost(job) return job.lt_max_cost or record.handler(job).max_cost end

  -- What counts against `max_cost`: every attempt since a person last asked for the job.
  function record.spent_since_asked(job) return (job.lt_spent or 0) - (job.lt_spent_before or 0) end

  -- What the job asks of the rules. The handler's part is the one in force now.
  function record.demand(job)
    local handler, provider = record.handler(job), policy.limits[job.lane.provider_scope]
    local demand = {
      cost = job.lt_cost or handler.cost or provider.default_cost,
      tokens = job.lt_tokens or handler.tokens or 0,
      locks = {},
    }
    -- A job whose first call found no room waits until that call would.
    local needs_at = job.lt_needs and handler.others and job["lt_needs_at:" .. job.lt_handler]
    if needs_at then
      demand.short = { scopes = { needs_at, job.lane.tenant_scope }, cost = job.lt_needs }
    elseif job.lt_needs then
      demand.cost = math.max(demand.cost or 0, job.lt_needs)
    end
    demand.others = handler.others
    if job.lt_handler and not policy.problem and (handler == NO_HANDLER or handler.damaged) then
      demand.unknown_handler = job.lt_handler
    end
    if job.lt_shares then
      demand.shares = {}
      for scope in job.lt_shares:gmatch("%S+") do
        table.insert(demand.shares, scope)
      end
    end
    if handler.lock then table.insert(demand.locks, "lock:" .. handler.lock) end
    if job.lt_serial then table.insert(demand.locks, "lock:serial:" .. job.lt_serial) end
    -- No branch can be reviewed while a reply to its job, or a child of it, has yet to end.
    local holds_up_review = job.lt_review == "open" or job.lt_replies_to or job.lt_parent
    if handler.max_unreviewed and not holds_up_review then
      table.insert(demand.locks, concurrency.review_lock(job.lt_handler))
    end
    return demand
  end

  local function own_fields_but(left_out)
    return cached(function(field) return field:sub(1, 3) == "lt_" and not left_out[field] end)
  end

  local function add_fields(fields, job, is_wanted)
    for field, value in pairs(job) do
      if is_wanted[field] then fields[field] = value end
    end
    return fields
  end

  local IS_SHOWN = own_fields_but({ lt_seq = true, lt_history = true, lt_charges = true })

  -- For Python: the text fields, without the payload.
  function record.export(job)
    local fields = {
      id = job.id,
      state = job.state,
      origin = job.origin,
      status = job.status,
      description = job.description,
      created_at = job.created_at,
      worker_name = job.worker_name,
      batch = job.batch,
      dependency_ids = job.dependency_ids,
    }
    return add_fields(fields, job, IS_SHOWN)
  end

  -- stylua: ignore
  local IS_FOR_A_WORKER = own_fields_but({
    lt_seq = true, lt_history = true, lt_charges = true,
    lt_state = true, lt_started = true, lt_execution = true, lt_batch = true,
  })

  -- The same for a claim, without what the worker knows or never reads.
  function record.export_claimed(job)
    local fields = { id = job.id, origin = job.origin, description = job.description }
    if job.state == "tracking" then fields.state = job.state end
    fields.batch = job.batch
    return add_fields(fields, job, IS_FOR_A_WORKER)
  end
end
