#!lua flags=no-writes
-- Read jobs by id, or a page of a selection or of the waiting stock jobs, newest first.
-- Request  ids, with_result; or wanted, place and count, as jobs/selection takes them; or for
--          stock jobs before, count and perhaps a provider
-- Reply    jobs; before or place, to ask for the next page
-- include jobs/money/charges
-- include jobs/records/history
-- include jobs/running/reservations
-- include jobs/rq/runs
-- include jobs/records/selection

local answer = { jobs = {} }

local function add(id, state, score)
  local job = record.load(id)
  if not job or (state and job.state ~= state) then return end
  local fields = history.export(job)
  fields.score = score
  local is_under_way = job.state == "running" or job.state == "tracking"
  local used = is_under_way and (reservations.find(id) or {}).used
  for field, total in pairs(used and charges.totals_with(job, used) or {}) do
    fields[field] = total
  end
  if request.with_result and job.state == "succeeded" then
    fields.return_value = rq.return_value(id)
  end
  answer.jobs[#answer.jobs + 1] = fields
end

local function read_stock_page()
  for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
    if (request.provider or provider) == provider and record.has_stock(provider) then
      local ids, is_whole = rq.waiting_ids(provider, request.before or 0, request.count)
      for _, id in ipairs(ids) do
        add(id, "waiting")
      end
      if not is_whole then answer.before = (request.before or 0) + request.count end
    end
  end
end

return reply(function()
  if request.ids then
    for _, id in ipairs(request.ids) do
      add(id)
    end
  elseif request.wanted then
    answer.place = selection.step(request.wanted, request.place, request.count, add)
  else
    read_stock_page()
  end
  return answer
end)
