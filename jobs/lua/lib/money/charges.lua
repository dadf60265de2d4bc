-- The one writer of what was spent.
--
-- A charge is a row. It names its day, provider, account and tenant, and may name a handler, a model
-- and a tier. It may have any of the amounts cost, estimated (the part of the cost that nothing
-- measured), saved, tokens and calls, and `kinds`, which splits its tokens for the day's sums alone.
-- Nothing is ever unwritten: a correction is a negative row.
--
-- The rows of a job are also kept by their holder, so that a correction can find where they fell.
-- While the job is under way that is its reservation, as `charges` with their totals in `used`, so a
-- charge never has to read a record that may hold a large payload. Afterwards it is the job. Its
-- `lt_charges` has a line for each row: the day and names, a tab, and the amounts.
-- include admission/budget
-- include admission/shares
-- include jobs/records/record
-- include jobs/records/stats
-- include jobs/relatives/batches

local charges = { STANDARD = "standard" } -- the tier of a row that names none
do
  local MEASURES = { "cost", "estimated", "saved", "tokens", "calls" }
  local FIELDS = { "lt_spent", "lt_estimated", "lt_saved", "lt_used_tokens", "lt_calls" } -- of a job

  -- The day that a charge falls on. Without a policy, the zone is unknown.
  function charges.day(since) return policy.problem and since.day or budget.today() end

  -- The names of a row that are known before anything is used.
  function charges.payer(who, handler, day)
    return {
      day = day,
      provider = who.provider,
      account = who.account,
      tenant = who.tenant,
      handler = handler,
    }
  end

  -- `used` has amounts, or is_estimate in the place of `estimated`. It may have a model and a tier
  -- other than the payer's, and the `basis` on which its cost is known. `peak_ratio` says how much
  -- more that would have been in a peak that the job has waited out.
  function charges.row(payer, used, peak_ratio)
    local row = {
      day = payer.day,
      provider = payer.provider,
      account = payer.account,
      tenant = payer.tenant,
      handler = payer.handler,
      model = used.model or payer.model,
      tier = used.tier or payer.tier,
      basis = used.basis,
      cost = used.cost,
      estimated = used.estimated,
      saved = used.saved,
      tokens = used.tokens,
      calls = used.calls,
      kinds = used.kinds,
    }
    if used.is_estimate then
      row.estimated = used.cost
    elseif peak_ratio and used.cost then
      row.saved = (used.cost + (used.saved or 0)) * peak_ratio - used.cost
    end
    return row
  end

  -- The model comes last, since only its name may hold a space.
  local function names_of(row)
    local handler, tier, model = row.handler or "", row.tier or charges.STANDARD, row.model or ""
    -- stylua: ignore
    return row.provider .. " " .. row.account .. " " .. row.tenant .. " " .. handler .. " " .. tier
      .. " " .. model
  end

  local function add_amounts(sum, amounts)
    for i = 1, #MEASURES do
      local measure = MEASURES[i]
      local amount = amounts[measure]
      if amount then sum[measure] = (sum[measure] or 0) + amount end
    end
    return sum
  end

  local function amounts_of(row)
    return {
      cost = row.cost,
      estimated = row.estimated,
      saved = row.saved,
      tokens = row.tokens,
      calls = row.calls,
    }
  end

  -- A job's amounts, by the day and names of their rows.
  local function read_kept(job)
    local kept = {}
    for name, text in (job.lt_charges or ""):gmatch("([^\t\n]+)\t([^\n]+)") do
      local amounts, next_amount = {}, text:gmatch("%S+")
      for i = 1, #MEASURES do
        local measure = MEASURES[i]
        amounts[measure] = tonumber((next_amount()) or 0) or 0
      end
      kept[name] = add_amounts(kept[name] or {}, amounts)
    end
    return kept
  end

  local function kept_with(job, added)
    local kept, text = added, nil
    if job.lt_charges then
      kept = read_kept(job)
      for name, amounts in pairs(added) do
        kept[name] = add_amounts(kept[name] or {}, amounts)
      end
    end
    for name, amounts in pairs(kept) do
      -- stylua: ignore
      local line = name .. "\t" .. DIGITS[amounts.cost or 0] .. " " .. DIGITS[amounts.estimated or 0]
        .. " " .. DIGITS[amounts.saved or 0] .. " " .. DIGITS[amounts.tokens or 0]
        .. " " .. DIGITS[amounts.calls or 0]
      text = text and text .. "\n" .. line or line
    end
    return text or ""
  end

  -- The totals in a job's record, as they are with these amounts added.
  function charges.totals_with(job, used)
    local fields = { lt_basis = job.lt_basis ~= "metered" and used.basis or nil }
    for i = 1, #MEASURES do
      local amount, field = used[MEASURES[i]], FIELDS[i]
      if amount then fields[field] = (job[field] or 0) + amount end
    end
    return fields
  end

  local function add_to_job(job, used, kept)
    if job.batch or job.lt_borrowers then batches.charge(job, used, kept) end
    local fields = charges.totals_with(job, used)
    fields.lt_charges = kept and kept_with(job, kept)
    record.set(job, fields)
  end

  local function add_to_reservation(reservation, row, name)
    local used = reservation.used and add_amounts(reservation.used, row) or amounts_of(row)
    if row.cost and (not used.basis or (row.cost > 0 and used.basis ~= "metered")) then
      used.basis = row.basis or used.basis
    end
    reservation.used = used
    if not name then return end
    local kept = reservation.charges or {}
    kept[name] = kept[name] and add_amounts(kept[name], row) or amounts_of(row)
    reservation.charges = kept
  end

  local credit_of, credits = once(
    function(name) return tonumber(call("HGET", KEY.CREDIT, name)) or 0 end
  )

  local function write_credits()
    call("HSET", KEY.CREDIT, from_map(credits))
    call("PEXPIRE", KEY.CREDIT, calendar.DAY_MS)
  end

  -- Money is rounded up to a whole millionth, and the excess is credited to the next charge. So
  -- nothing is free by rounding, and a million small calls cost what they add up to.
  local function round(amount, kind, row)
    if not amount or amount % 1 == 0 then return amount end
    local name = kind .. row.provider .. " " .. row.tenant
    local owed = amount - credit_of(name)
    local whole = math.ceil(owed - 1e-6) + 0
    credits[name], at_end.credits = whole - owed, write_credits
    return whole
  end

  -- Returns the row's day and names; nil if all its amounts are zero.
  local function add_to_day(row)
    local key, stats_key, names = KEY.CHARGES .. row.day, stats.key(row.provider), nil
    for i = 1, #MEASURES do
      local measure = MEASURES[i]
      local amount = row[measure]
      if amount and amount ~= 0 then
        names = names or names_of(row)
        counts.add(key, measure .. " " .. names, amount)
        -- The metrics' counters never go down, so what is taken back has counters of its own.
        if amount > 0 then
          counts.add(stats_key, "used:" .. measure, amount)
        else
          counts.add(stats_key, "refunded:" .. measure, -amount)
        end
      end
    end
    if not names then return nil end
    counts.keep_sums(key, budget.KEPT_MS)
    if row.kinds then
      for kind, tokens in pairs(row.kinds) do
        counts.add(key, kind .. " " .. names, tokens)
      end
    end
    if (row.tier or charges.STANDARD) ~= charges.STANDARD and (row.cost or 0) > 0 then
      counts.add(stats_key, "tier:" .. row.tier, row.cost)
    end
    return row.day .. " " .. names
  end

  -- Writes a row, and every total that it is a part of. It leaves the row's money rounded.
  -- `holder` is a reservation, which the caller saves; or a job; or nil, for a call of no job.
  function charges.put(row, holder)
    local cost = round(row.cost, "", row)
    if row.estimated == row.cost then row.estimated = cost end
    row.cost, row.saved = cost, round(row.saved, "saved ", row)

    local name = add_to_day(row)
    budget.charge(row, cost or 0, row.day)
    if not holder then return end
    local is_job = holder.id ~= nil
    local shared = (is_job and record.demand(holder) or holder.demand).shares
    if shared then shares.charge(shared, cost or 0) end
    if is_job then
      add_to_job(holder, row, name and { [name] = row })
    else
      add_to_reservation(holder, row, name)
    end
  end

  -- The execution is over, so its job becomes the holder of its rows.
  function charges.hand_over(reservation, job)
    if reservation.used then add_to_job(job, reservation.used, reservation.charges) end
  end

  -- The row that takes this one back.
  function charges.negative(row)
    local amounts = {}
    for i = 1, #MEASURES do
      local measure = MEASURES[i]
      amounts[measure] = row[measure] and 0 - row[measure]
    end
    return charges.row(row, amounts)
  end

  -- What a job has been charged for executions that are over. Each row has all of the amounts.
  function charges.rows_of(job)
    local rows = {}
    for name, row in pairs(read_kept(job)) do
      row.day, row.provider, row.account, row.tenant, row.handler, row.tier, row.model =
        name:match("^(%S+) (%S+) (%S*) (%S+) (%S*) (%S+) (.*)$")
      row.name = name
      rows[#rows + 1] = row.day and row
    end
    return rows
  end
end
