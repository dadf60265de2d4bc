#!lua
-- Bring some jobs' records up to date, and index them. Each is judged by its own fields, so doing
-- it twice changes nothing. A payload may be large, so no record is read whole.
--
-- Request  ids; offsets, the zone's {from when, offset}, oldest first
-- include store/calendar
-- include jobs/records/record

local function day_of(at_ms)
  local offset_ms = request.offsets[1][2]
  for _, change in ipairs(request.offsets) do
    if change[1] <= at_ms then offset_ms = change[2] end
  end
  local day_number = math.floor((at_ms + offset_ms) / calendar.DAY_MS)
  return string.format("%04d-%02d-%02d", calendar.date(day_number))
end

-- `lt_booked` had a line of "DAY PROVIDER HANDLER MODEL" for what format 2 charged, and format 1
-- kept only the sum. No row knew its account.
local function convert_charges(key, job)
  local rows, rest, calls = {}, tonumber(job.lt_spent) or 0, tonumber(job.lt_calls) or 0
  local function add(day, provider, handler, model, cost, estimated, tokens, saved)
    local name = { day, provider, "", job.lane.tenant, handler, "standard", model }
    local amounts = { cost, estimated, saved, tokens, digits(calls) }
    rows[#rows + 1] = table.concat(name, " ") .. "\t" .. table.concat(amounts, " ")
    rest, calls = rest - (tonumber(cost) or 0), 0
  end
  for line in (job.lt_booked or ""):gmatch("[^\n]+") do
    local parts = { line:match("^(%S+) (%S+) (%S*) (.*)\t(%S+) (%S+) (%S+) (%S+)$") }
    if parts[1] then add(unpack(parts)) end
  end
  if rest > 0 then
    local day = day_of(tonumber(job.lt_ended) or tonumber(job.lt_started) or now_ms)
    add(day, job.lane.provider, "", "", digits(rest), 0, 0, 0)
  end
  if rows[1] then call("HSET", key, "lt_charges", table.concat(rows, "\n")) end
  call("HDEL", key, "lt_booked")
end

-- The charge of an execution whose end nobody saw, which a late report may yet correct.
local function convert_open_charge(key, job, field)
  local _, old = pcall(cjson.decode, call("HGET", key, field))
  if type(old) ~= "table" or old.payer or not old.tokens then return end
  local lane = old.lane and record.lane(old.lane) or job.lane
  local charge = {
    payer = {
      day = old.day,
      provider = lane.provider,
      account = "",
      tenant = lane.tenant,
      handler = old.handler,
    },
    estimated = old.estimated,
    tokens = old.tokens,
    reported = { cost = (old.cost or 0) - (old.estimated or 0), tokens = old.reported_tokens },
  }
  call("HSET", key, field, cjson.encode(charge))
end

-- The JSON is edited as text, since Lua would round its numbers.
local function name_handler_in_session(key, job)
  if not job.lt_handler or job.lt_session:sub(1, 9) ~= '{"agent":' then return end
  local head = '{"handler":' .. cjson.encode(job.lt_handler) .. ","
  call("HSET", key, "lt_session", head .. job.lt_session:sub(2))
end

local FIELDS = {
  "origin",
  "group_id",
  "lt_state",
  "lt_handler",
  "lt_spent",
  "lt_calls",
  "lt_booked",
  "lt_charges",
  "lt_started",
  "lt_ended",
  "lt_session",
}

local function convert(id)
  local key, job = rq.key("job", id), { id = id }
  local values = redis.pcall("HMGET", key, unpack(FIELDS))
  if not values[1] then return end
  for i, field in ipairs(FIELDS) do
    job[field] = values[i] or nil
  end
  job.lane = record.lane(job.origin)
  job.batch = not job.lane.is_stock and job.group_id ~= "" and job.group_id or nil

  local since_us = job.lt_state and call("ZSCORE", record.index(job.lt_state), id)
  if since_us then indexes.add(job, job.lt_state, since_us) end
  if (job.lt_spent or job.lt_booked) and not job.lt_charges then convert_charges(key, job) end
  if job.lt_session then name_handler_in_session(key, job) end
  for _, field in ipairs(call("HKEYS", key)) do
    if field:sub(1, 10) == "lt_charge:" then convert_open_charge(key, job, field) end
  end
end

return reply(function()
  for _, id in ipairs(request.ids) do
    convert(id)
  end
  return true
end)
