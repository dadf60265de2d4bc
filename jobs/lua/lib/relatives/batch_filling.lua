-- Adding jobs and their rows to a batch.
-- include admission/shares
-- include store/counts
-- include jobs/relatives/batches
-- include jobs/records/record

local batch_filling = {}
do
  local FILLING_MS = 60000

  -- Why nothing can be added under this name; nil if it can.
  function batch_filling.refusal(name)
    local is_deleted = call("HEXISTS", batches.key(name), "is_deleted") == 1
    if is_deleted then return "is being deleted" end
    if
      call("EXISTS", batches.key(name)) == 0 and call("EXISTS", batches.members_key(name)) == 1
    then
      return "is the name of a stock RQ group"
    end
  end

  local function add_columns(key, columns)
    local all, is_known = cjson.decode(call("HGET", key, "columns") or "[]"), {}
    for _, column in ipairs(all) do
      is_known[column] = true
    end
    for _, column in ipairs(columns) do
      all[#all + 1] = not is_known[column] and column or nil
    end
    if all[1] then call("HSET", key, "columns", cjson.encode(all)) end
  end

  -- `wanted` has name; it may have is_named, notify_once, budget and columns.
  function batch_filling.open(wanted)
    local key, scope = batches.key(wanted.name), batches.scope(wanted.name)
    if call("HSETNX", key, "created", now_ms) == 1 then
      -- Its jobs share this from the start, so that it can be given a budget later.
      if wanted.is_named or wanted.budget then shares.open(scope, { batch = wanted.name }) end
    end
    if wanted.notify_once then call("HSET", key, "notify_once", 1) end
    if wanted.budget then shares.set_limit(scope, wanted.budget) end
    if wanted.columns then add_columns(key, wanted.columns) end
    call("HSET", key, "filling_until", now_ms + FILLING_MS)
    call("ZADD", KEY.BATCHES, now_ms, wanted.name)
  end

  local list_group = once(function(name) return call("SADD", batches.ALL_GROUPS, name) end)

  -- For a job that is about to be stored, whose fields name its batch.
  function batch_filling.join(id, fields, estimate)
    local name = fields.group_id
    local scope = batches.scope(name)
    fields.lt_shares = fields.lt_shares or shares.exists(scope) and scope or nil
    call("SADD", batches.members_key(name), id)
    list_group(name)
    counts.add(batches.key(name), estimate and "priced" or "unpriced", 1)
    if estimate then counts.add(batches.key(name), "estimate", estimate) end
  end

  -- The job of the batch's row that has this likeness, as a key would give it.
  function batch_filling.find_row(name, likeness)
    local id = call("HGET", KEY.LIKENESSES .. name, likeness)
    return id and record.load(id) and { id = id }
  end

  function batch_filling.add_row(name, id, row, likeness)
    if likeness then call("HSET", KEY.LIKENESSES .. name, likeness, id) end
    call("RPUSH", KEY.ROWS .. name, row and id .. " " .. row or id)
  end

  local function with(words, word) return words and words .. " " .. word or word end

  -- Makes a job that is stored already one of this batch's too. From now on the batch counts it,
  -- keeps it, and holds it to its budget.
  function batch_filling.lend(job, name)
    if job.lane.is_stock or call("SADD", batches.members_key(name), job.id) == 0 then return end
    local scope = batches.scope(name)
    record.set(job, {
      lt_borrowers = with(job.lt_borrowers, name),
      lt_shares = shares.exists(scope) and with(job.lt_shares, scope) or nil,
    })
    list_group(name)
    indexes.add(job, job.state, call("ZSCORE", record.index(job.state), job.id) or digits(now_us))
    if job.lt_ended then counts.add(batches.key(name), "ended_before", 1) end
  end

  -- A row whose key has a job already is answered by that job, unless it was dropped. Each such row
  -- is added once, however often it is sent: `repeats` says how often its key came before in the
  -- same input.
  function batch_filling.borrow(name, id, repeats, row)
    local job = record.load(id)
    if job and job.batch == name and not repeats then return end
    if call("HSETNX", KEY.BORROWED .. name, id .. " " .. (repeats or 0), 1) == 0 then return end
    batch_filling.add_row(name, id, row)
    if job then batch_filling.lend(job, name) end
  end

  function batch_filling.close(name, has_new_jobs)
    call("HDEL", batches.key(name), "filling_until")
    if has_new_jobs then batches.tally(name) end
  end
end
