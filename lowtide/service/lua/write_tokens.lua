#!lua flags=allow-oom
-- Take tokens away and grant others, in one step.
-- Request  remove, their ids; put, grants by id; by and changes, for the audit log; and from `apply`,
--          file_ids, those of all the file's tokens as JSON
-- replica awaited
-- include admission/audit

local function remove(id)
  local digest = cjson.decode(call("HGET", KEY.TOKENS, id) or "{}").digest
  if digest then call("HDEL", KEY.TOKEN_IDS, digest) end
  call("HDEL", KEY.TOKENS, id)
end

return reply(function()
  for _, id in ipairs(request.remove) do
    remove(id)
  end
  for id in pairs(request.put) do
    remove(id)
  end
  for id, grant in pairs(request.put) do
    call("HSET", KEY.TOKENS, id, grant)
    local digest = cjson.decode(grant).digest
    if digest then call("HSET", KEY.TOKEN_IDS, digest, id) end
  end
  if request.file_ids then call("SET", KEY.FILE_TOKENS, request.file_ids) end
  if request.changes then audit("apply", "tokens", request.by, request.changes) end
  return true
end)
