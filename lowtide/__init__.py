"""lowtide starts expensive jobs only when the whole fleet may."""
