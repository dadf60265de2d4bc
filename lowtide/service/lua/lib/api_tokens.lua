-- The API's tokens. The id of one that was issued at run time is its tenant, a dot and a suffix.
-- include store/base

local api_tokens = {}

local function digest_in(grant)
  local is_read, fields = pcall(cjson.decode, grant)
  return is_read and type(fields) == "table" and fields.digest
end

-- Nil for a token of the settings file, since a name has no dot.
function api_tokens.tenant_of(id) return id:match("^(.+)%.") end

function api_tokens.issued_to(tenant)
  return call("ZRANGE", KEY.ISSUED_TOKENS, "[" .. tenant .. ".", "(" .. tenant .. "/", "BYLEX")
end

function api_tokens.put(id, grant)
  call("HSET", KEY.TOKENS, id, grant)
  local digest = digest_in(grant)
  if digest then call("HSET", KEY.TOKEN_IDS, digest, id) end
  if api_tokens.tenant_of(id) then call("ZADD", KEY.ISSUED_TOKENS, 0, id) end
end

function api_tokens.remove(id)
  local digest = digest_in(call("HGET", KEY.TOKENS, id))
  if digest then call("HDEL", KEY.TOKEN_IDS, digest) end
  call("HDEL", KEY.TOKENS, id)
  if call("ZREM", KEY.ISSUED_TOKENS, id) == 1 then call("SADD", KEY.WITHDRAWN, id) end
end
