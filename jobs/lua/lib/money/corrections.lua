-- A person's word on what a job really used, in the place of what it was charged.
-- include jobs/money/charges
-- include jobs/waiting/waiting

local corrections = {}
do
  -- The largest charge is the likeliest to be the wrong one, so the change begins there. Only the
  -- last can be taken below zero.
  local function spread(rows, measure, change, apply)
    table.sort(rows, function(a, b)
      if a[measure] ~= b[measure] then return a[measure] > b[measure] end
      return a.name > b.name
    end)
    for i, row in ipairs(rows) do
      local part = i == #rows and change or math.max(change, -math.max(row[measure], 0))
      apply(row, part)
      change = change - part
      if change == 0 then return end
    end
  end

  local function put(job, row, amounts) charges.put(charges.row(row, amounts), job) end

  local function correct_cost(job, rows, cost)
    for _, row in ipairs(rows) do
      if row.estimated ~= 0 then put(job, row, { estimated = -row.estimated }) end
    end
    spread(rows, "cost", cost - (job.lt_spent or 0), function(row, part)
      local saved = row.saved > 0 and math.ceil(row.saved * part / math.max(row.cost, 1)) or nil
      put(job, row, { cost = part, saved = saved })
    end)
  end

  local function correct_tokens(job, rows, tokens)
    local age_ms = now_ms - (tonumber(job.lt_ended) or now_ms)
    spread(rows, "tokens", tokens - (job.lt_used_tokens or 0), function(row, part)
      put(job, row, { tokens = part })
      if age_ms < rate.LONGEST_DEBT_S * 1000 then rate.spend("tokens", row.provider, part) end
    end)
  end

  -- `truth` has cost or tokens or both, for all of the job's executions together. For a job that
  -- was charged nothing, they fall on `day`.
  function corrections.apply(job, truth, day)
    local rows = charges.rows_of(job)
    if not rows[1] then
      local nothing = { cost = 0, estimated = 0, saved = 0, tokens = 0 }
      rows[1] = charges.row(charges.payer(job.lane, job.lt_handler, day), nothing)
    end
    if truth.tokens then correct_tokens(job, rows, truth.tokens) end
    if not truth.cost then return end
    correct_cost(job, rows, truth.cost)

    local closed = { lt_corrected = job.lt_execution, lt_estimated = false, lt_basis = "reported" }
    -- A late report would now correct a charge that is no longer there.
    for field in pairs(job) do
      if field:find("^lt_charge:") then closed[field] = false end
    end
    if (job.lt_spent_before or 0) > truth.cost then closed.lt_spent_before = truth.cost end
    record.set(job, closed)
    for _, row in ipairs(rows) do
      waiting.reconsider("tenant:" .. row.tenant)
      waiting.reconsider("provider:" .. row.provider)
    end
    wake_workers()
  end
end
