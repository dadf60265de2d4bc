-- Storing the jobs of a request, as jobs/enqueue describes it.
-- include jobs/relatives/batch_filling
-- include jobs/relatives/family
-- include jobs/records/keeping
-- include jobs/relatives/tallies
-- include jobs/waiting/waiting

local function known_job(wanted)
  if not wanted.fields.lt_key then
    local batch = wanted.likeness and request.batch
    return batch and batch_filling.find_row(batch.name, wanted.likeness)
  end
  local id, fingerprint, state =
    unpack(call("HMGET", KEY.IDEMPOTENCY .. wanted.fields.lt_key, "id", "fingerprint", "state"))
  return id and { id = id, fingerprint = fingerprint, state = state }
end

-- Whether a pool's job must run in a peak depends on its member, so that is settled first.
local function lane_in_pool(fields, lane, due_ms)
  local job = setmetatable({ lane = lane, lt_due = due_ms }, { __index = fields })
  local member = pools.member_for(job)
  if not member then return lane end
  fields.lt_handler = member
  return record.lane(following.to_member(job, fields.lt_pool, member).origin)
end

local function store(wanted, payload)
  local fields = wanted.fields
  local lane = record.lane(wanted.lane)
  local due_ms, peak_from = wanted.due_ms or now_ms + (wanted.delay_ms or 0), fields.lt_peak_from
  if fields.lt_pool then lane = lane_in_pool(fields, lane, due_ms) end
  -- If no cheap hour comes in time, waiting would gain nothing.
  if
    peak_from
    and (peak.next_opening(lane.provider, math.max(due_ms, now_ms)) or math.huge) > peak_from
  then
    lane, fields.lt_peak_from = record.lane(lane.name .. ".peak"), nil
  end
  if wanted.deadline_in_ms then fields.lt_deadline = now_ms + wanted.deadline_in_ms end
  fields.origin, fields.data, fields.created_at = lane.name, payload, rq.now()
  if fields.group_id then
    batch_filling.join(wanted.id, fields, wanted.expected or wanted.estimate)
  end

  local job = record.create(wanted.id, lane.name)
  waiting.enter(job, fields, false, due_ms)
  if fields.lt_key then
    call("HSET", KEY.IDEMPOTENCY .. fields.lt_key, "id", job.id, "fingerprint", wanted.fingerprint)
  end
  return job
end

-- A request that was stored, and whose reply was lost, must not be refused the second time.
local function is_repeat()
  for _, wanted in ipairs(request.jobs) do
    if not wanted.is_named and record.load(wanted.id) then return true end
  end
end

-- Whether the policy, or a tenant's budget, is no longer what the jobs were checked against.
local function is_stale()
  for tenant, assumed in pairs(request.budgets) do
    local limits = policy.limits["tenant:" .. tenant]
    local daily, monthly = limits.daily or limits.monthly, limits.monthly or limits.daily
    if assumed ~= (daily and math.min(daily, monthly) or -1) then return true end
  end
  return request.expects ~= (policy.revision or "")
end

-- `answering` is jobs/replies, if any of the jobs is a reply.
local function store_all(answering)
  if request.expects and is_stale() and not is_repeat() then return { stale = true } end
  local are_known = {}
  for i, wanted in ipairs(request.jobs) do
    local known = known_job(wanted)
    are_known[i] = known and true or false
    -- A job that comes again under its own id is the same one, even if its text has changed.
    if known and known.id ~= wanted.id and known.fingerprint ~= wanted.fingerprint then
      return { conflict = known.id, index = i - 1 }
    end
  end
  local most = policy.global.max_backlog
  if
    most
    and request.size
    and call("ZCARD", record.index("waiting")) + request.size > most
    and not is_repeat()
  then
    return { backlog_full = most }
  end
  local batch = request.batch and request.batch.name
  local no_batch = batch and batch_filling.refusal(batch)
  if no_batch then return { no_batch = no_batch } end
  if request.check_only then return { jobs = are_known } end

  if batch then batch_filling.open(request.batch) end
  if batch and request.batch.budget then waiting.reconsider(batches.scope(batch)) end
  local tally = not batch and request.tally or nil

  local answers, stored = {}, 0
  for i, wanted in ipairs(request.jobs) do
    local known = known_job(wanted)
    local job = record.load(known and known.id or wanted.id)
    if job or known then
      local id = job and job.id or known.id
      answers[i] = {
        id,
        job and job.state or known.state or "unknown",
        id ~= wanted.id or wanted.is_named or false,
      }
      if batch then batch_filling.borrow(batch, id, wanted.repeats, wanted.row) end
      local refusal = request.parent and family.adopt_again(request.parent, id)
      if refusal then return { no_child = refusal } end
    else
      local refusal = request.parent and family.adopt(request.parent, wanted.id, wanted.fields)
      if refusal then return { no_child = refusal } end
      refusal = wanted.replies_to
        and answering.take_over(wanted.replies_to, wanted.id, wanted.fields)
      if refusal then return { no_reply = refusal, index = i - 1 } end
      if wanted.fields.lt_batch then tallies.count_stored(wanted.fields.lt_batch, 1, true) end
      wanted.fields.lt_batch = tally or wanted.fields.lt_batch
      wanted.fields.group_id = batch or wanted.fields.group_id
      if batch then batch_filling.add_row(batch, wanted.id, wanted.row, wanted.likeness) end
      job = store(wanted, ARGV[3 + i])
      if wanted.replies_to then answering.note_stored(job) end
      if job.lt_parent or job.lt_replies_to then keeping.hold_head(job) end
      answers[i], stored = { wanted.id, "waiting", false }, stored + 1
    end
  end
  if tally then tallies.count_stored(tally, stored, request.is_last) end
  if batch and request.is_last then batch_filling.close(batch, request.batch.has_new_jobs) end
  if not stored_format then call("SET", KEY.FORMAT, FORMAT) end
  return { jobs = answers }
end
