#!lua flags=no-writes
-- How a batch stands; or a page of its rows.
-- Request  name; for rows: skip, and with_results
-- Reply    false if there is no such batch. Its hash, with states, budget, running_cost, waiting
--          (its oldest such job) and pace {ends, since_ms}; or rows {id, row, job}, and is_last
-- include admission/shares
-- include jobs/relatives/batches
-- include jobs/running/reservations
-- include jobs/rq/runs

local MOST_ROWS, MOST_BYTES = 200, 2 * 1024 * 1024
local MOST_UNDER_WAY, LATEST_ENDS = 200, 100
local FIELDS = { "lt_state", "group_id", "lt_spent", "lt_error", "lt_reply", "lt_handler" }
local name = request.name

local function index(state) return indexes.key(state, "batch " .. name) end

local function read_job(id)
  local job, values = { id = id }, redis.pcall("HMGET", rq.key("job", id), unpack(FIELDS))
  for at, field in ipairs(FIELDS) do
    job[field] = values[at] or nil
  end
  return job
end

-- A row whose job was answered has the outcome of the last reply, and the cost of them all.
local function outcome_of(job)
  local answer = job.lt_reply and read_job(job.lt_reply)
  if not (answer and answer.lt_state) then return job end
  answer.lt_spent = job.lt_spent and digits(job.lt_spent + (answer.lt_spent or 0))
    or answer.lt_spent
  return outcome_of(answer)
end

local function read_rows()
  local entries = call("LRANGE", KEY.ROWS .. name, request.skip, request.skip + MOST_ROWS - 1)
  local rows, bytes = {}, 0
  for i, entry in ipairs(entries) do
    if bytes > MOST_BYTES then return { rows = rows } end
    local id, own = entry:match("^(%S+) ?(.*)$")
    local row = read_job(id)
    if request.with_results then
      row = outcome_of(row)
      row.own, row.result = own, row.lt_state == "succeeded" and rq.return_value(row.id) or nil
      bytes = bytes + #own + #(row.result or "")
    end
    rows[i] = row
  end
  return { rows = rows, is_last = #entries < MOST_ROWS }
end

local function running_cost()
  local cost
  for _, state in ipairs({ "running", "tracking" }) do
    for _, id in ipairs(call("ZRANGE", index(state), 0, MOST_UNDER_WAY - 1)) do
      local used = (reservations.find(id) or {}).used
      if used and used.cost then cost = (cost or 0) + used.cost end
    end
  end
  return cost
end

-- It is measured afresh when the budget is changed, since the batch may have stood still for that.
local function pace(states, from_ms)
  local state = states.succeeded >= states.failed and "succeeded" or "failed"
  if states[state] == 0 then return nil end
  local rank = -math.min(states[state], LATEST_ENDS)
  local since_us = call("ZRANGE", index(state), rank, rank, "WITHSCORES")[2]
  if from_ms and from_ms * 1000 > tonumber(since_us) then since_us = digits(from_ms * 1000) end
  local ends = call("ZCOUNT", index("succeeded"), "(" .. since_us, "inf")
    + call("ZCOUNT", index("failed"), "(" .. since_us, "inf")
  return { ends = ends, since_ms = math.floor(since_us / 1000) }
end

return reply(function()
  local flags = batches.find(name)
  if not flags or flags.is_deleted then return false end
  if request.skip then return read_rows() end
  local answer = to_map(call("HGETALL", batches.key(name)))
  answer.now_ms, answer.rows = now_ms, call("LLEN", KEY.ROWS .. name)
  answer.is_filling = batches.is_filling(name)
  answer.budget = (shares.describe(batches.scope(name)) or {}).limit
  answer.states = select(2, batches.count(name, indexes.STATES))
  answer.running_cost, answer.pace = running_cost(), pace(answer.states, answer.paced_from)
  answer.waiting = call("ZRANGE", index("waiting"), 0, 0)[1]
  return answer
end)
