"""From a folder or an archive to a `ClipStore`: finding its clips, reading them all, and caching them."""
