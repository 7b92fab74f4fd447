//! A cache for an adapter's API lookups.

use std::borrow::Borrow;
use std::hash::Hash;
use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A thread-safe LRU cache. It is bounded because unauthorized senders can cause lookups.
pub struct Cache<K, V>(Mutex<LruCache<K, V>>);

impl<K: Eq + Hash, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.lock().get(key).cloned()
    }

    pub fn put(&self, key: K, value: V) {
        self.0.lock().put(key, value);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
