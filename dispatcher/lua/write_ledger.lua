-- Change a source's ledger, unless anyone else has since it was read. The first write binds the
-- source to its place.
-- Request  keys, sources, name, place, read_version, new_version, put (job id -> entry), forget,
--          new_jobs
-- Reply    whether the ledger now holds the change
-- include store/base

return reply(function()
  local keys = request.keys
  local version = call("GET", keys.version) or ""
  if version == request.new_version then return true end
  if version ~= request.read_version then return false end

  call("SET", keys.version, request.new_version)
  call("HSET", request.sources, request.name, request.place)
  for job_id, entry in pairs(request.put) do
    call("HSET", keys.ledger, job_id, entry)
  end
  for _, job_id in ipairs(request.forget) do
    call("HDEL", keys.ledger, job_id)
  end
  if request.new_jobs > 0 then call("HINCRBY", keys.health, "attempts", request.new_jobs) end
  return true
end)
