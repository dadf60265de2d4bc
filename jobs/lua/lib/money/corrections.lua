-- A person's word on what a job really used, in the place of what it was charged.
-- include jobs/money/charges
-- include jobs/waiting/lanes

local corrections = {}
do
  -- Each row with what it was charged to. What no row accounts for was charged by a worker that
  -- kept none, and is taken to have fallen on `day`.
  local function rows_of(job, day)
    local rows, rest = {}, job.lt_spent or 0
    for name, row in pairs(bookings.read(job)) do
      local provider
      row.day, provider, row.handler, row.model = bookings.parse(name)
      row.who, row.name = scopes_of(provider, job.lane.account, job.lane.tenant), name
      rows[#rows + 1], rest = row, rest - row.cost
    end
    if rest > 0 or not rows[1] then
      rows[#rows + 1] = {
        name = "",
        day = day,
        who = job.lane,
        handler = job.lt_handler,
        cost = math.max(rest, 0),
        estimated = 0,
        tokens = 0,
        saved = 0,
        is_in_budgets_only = rest > 0,
      }
    end
    return rows
  end

  local function book(job, row, used, charge)
    used.handler, used.model = row.handler, row.model
    local charged = charge(row.who, used, row.day)
    charges.add_to_job(job, charged)
    bookings.add_to_job(job, bookings.add(nil, row.who, used, row.day, charged))
  end

  -- The largest charge is the likeliest to be the wrong one, so the change begins there.
  local function spread(rows, measure, change, apply)
    table.sort(rows, function(a, b)
      if a[measure] ~= b[measure] then return a[measure] > b[measure] end
      return a.name > b.name
    end)
    for _, row in ipairs(rows) do
      local part = math.max(change, -math.max(row[measure], 0))
      if part ~= 0 then apply(row, part) end
      change = change - part
    end
  end

  local function correct_cost(job, rows, cost)
    for _, row in ipairs(rows) do
      -- The metrics have counted this money already, so it does not pass charges.book again.
      if row.estimated > 0 then
        book(job, row, { cost = -row.estimated, is_estimate = true }, spending.charge)
        book(job, row, { cost = row.estimated }, spending.charge)
      end
    end
    spread(rows, "cost", cost - (job.lt_spent or 0), function(row, part)
      if row.is_in_budgets_only then return budget.charge(row.who, part, row.day) end
      local saved = row.saved > 0 and math.ceil(row.saved * part / math.max(row.cost, 1)) or nil
      book(job, row, { cost = part, saved = saved }, charges.book)
    end)
    record.set(job, { lt_spent = cost, lt_estimated = false, lt_basis = "reported" })
  end

  local function correct_tokens(job, rows, tokens)
    local age_ms = now_ms - (tonumber(job.lt_ended) or now_ms)
    spread(rows, "tokens", tokens - (job.lt_used_tokens or 0), function(row, part)
      book(job, row, { tokens = part }, charges.book)
      if age_ms < rate.LONGEST_DEBT_S * 1000 then rate.spend("tokens", row.who.provider, part) end
    end)
    record.set(job, { lt_used_tokens = tokens })
  end

  -- `truth` has cost or tokens or both, for all of the job's executions together.
  function corrections.apply(job, truth, day)
    local rows, closed = rows_of(job, day), { lt_corrected = job.lt_execution }
    if truth.tokens then correct_tokens(job, rows, truth.tokens) end
    if not truth.cost then return end
    shares.amend(record.demand(job).shares, truth.cost - (job.lt_spent or 0))
    correct_cost(job, rows, truth.cost)
    -- A late report would now correct a charge that is no longer there.
    for field in pairs(job) do
      if field:find("^lt_charge:") then closed[field] = false end
    end
    if (job.lt_spent_before or 0) > truth.cost then closed.lt_spent_before = truth.cost end
    record.set(job, closed)
    lanes.unblock(job.lane.tenant_scope)
    for _, row in ipairs(rows) do
      lanes.unblock(row.who.provider_scope)
    end
    wake_workers()
  end
end
