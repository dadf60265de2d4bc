-- On which days and usage rows a job's charges fell, so that a wrong one can be taken back there.
--
-- A job's `lt_booked` has a line for each: "DAY PROVIDER HANDLER MODEL", a tab, and the amounts.
-- include jobs/records/record

local bookings = { MEASURES = { "cost", "estimated", "tokens", "saved" } }
on_first_use(bookings, function()
  local NOTHING = { cost = 0, estimated = 0, tokens = 0, saved = 0 }

  local function add(rows, name, charged)
    local row = rows[name] or NOTHING
    rows[name] = {
      cost = row.cost + (charged.cost or 0),
      estimated = row.estimated + (charged.estimated or 0),
      tokens = row.tokens + (charged.tokens or 0),
      saved = row.saved + (charged.saved or 0),
    }
    return rows
  end

  -- Adds what spending.charge has charged to `rows`, which may be nil, and returns them.
  function bookings.add(rows, who, used, day, charged)
    local name = day .. " " .. who.provider .. " " .. (used.handler or "") .. " "
    return add(rows or {}, name .. (used.model or ""), charged)
  end

  -- The day, provider, handler and model.
  function bookings.parse(name) return name:match("^(%S+) (%S+) (%S*) (.*)$") end

  function bookings.read(job)
    local rows, texts = {}, (job.lt_booked or ""):gmatch("([^\t\n]+)\t(%S+) (%S+) (%S+) (%S+)")
    for name, cost, estimated, tokens, saved in texts do
      add(rows, name, {
        cost = tonumber(cost),
        estimated = tonumber(estimated),
        tokens = tonumber(tokens),
        saved = tonumber(saved),
      })
    end
    return rows
  end

  -- The job's `lt_booked`, with these rows added.
  function bookings.joined(job, added)
    local rows, texts = added, {}
    if job.lt_booked then
      rows = bookings.read(job)
      for name, charged in pairs(added) do
        add(rows, name, charged)
      end
    end
    for name, row in pairs(rows) do
      local amounts =
        { digits(row.cost), digits(row.estimated), digits(row.tokens), digits(row.saved) }
      texts[#texts + 1] = name .. "\t" .. table.concat(amounts, " ")
    end
    return table.concat(texts, "\n")
  end

  function bookings.add_to_job(job, added)
    if added then record.set(job, { lt_booked = bookings.joined(job, added) }) end
  end
end)
