//! The KV pool, and the radix tree that lets sequences share what is in it.
//!
//! The tree's nodes are the pages themselves. A full page is found by its parent and its tokens,
//! so there are no edges to split or merge.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};

type Key = (Option<PageId>, [Token; PAGE_TOKENS]);

pub struct PagePool {
    capacity: usize,
    /// Grows on demand, and freed pages are reused first, so memory is touched only when needed.
    pages: Vec<Page>,
    free: Vec<PageId>,
    tree: HashMap<Key, PageId>,
    /// Pages in the tree that no sequence holds, by when they were let go. A sequence holds a whole
    /// path and lets it go from the end, so the first of these is always a leaf.
    idle: BTreeMap<u64, PageId>,
    clock: u64,
}

#[derive(Default)]
struct Page {
    holders: usize,
    /// Its place in the tree.
    key: Option<Key>,
    idle_since: u64,
}

/// A sequence's hold on its pages. It cannot be copied, so it is released once.
#[must_use]
pub struct PageTable {
    pages: Vec<PageId>,
    /// The first so many are a path in the tree. The rest are this sequence's alone.
    shared: usize,
}

impl PageTable {
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The next page that could join the tree, when `tokens` have KV.
    fn next_key(&self, tokens: &[Token]) -> Option<Key> {
        let parent = self.shared.checked_sub(1).map(|last| self.pages[last]);
        Some((parent, *tokens.as_chunks().0.get(self.shared)?))
    }
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        let (tree, idle) = (HashMap::new(), BTreeMap::new());
        Self { capacity, pages: Vec::new(), free: Vec::new(), tree, idle, clock: 0 }
    }

    /// The pages that no sequence holds.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.free.len() + self.idle.len()
    }

    /// The pages of the longest cached prefix of `tokens`.
    pub fn prefix(&self, tokens: &[Token]) -> impl Iterator<Item = PageId> {
        tokens.as_chunks().0.iter().scan(None, |parent, &page| {
            *parent = self.tree.get(&(*parent, page)).copied();
            *parent
        })
    }

    pub fn hold_prefix(&mut self, tokens: &[Token]) -> PageTable {
        let pages: Vec<_> = self.prefix(tokens).collect();
        pages.iter().for_each(|&page| self.hold(page));
        PageTable { shared: pages.len(), pages }
    }

    /// Adds `count` pages, which must be available. The cache gives way, oldest first.
    pub fn grow(&mut self, table: &mut PageTable, count: usize) {
        for _ in 0..count {
            let page = self.free.pop().or_else(|| self.create()).or_else(|| self.evict());
            let page = page.expect("the caller checked that pages are available");
            self.page(page).holders = 1;
            table.pages.push(page);
        }
    }

    /// Puts the pages that `tokens` fill into the tree, up to one that has a twin there already.
    pub fn publish(&mut self, table: &mut PageTable, tokens: &[Token]) {
        while let Some(key) = table.next_key(tokens)
            && let Entry::Vacant(place) = self.tree.entry(key)
        {
            let page = *place.insert(table.pages[table.shared]);
            self.page(page).key = Some(key);
            table.shared += 1;
        }
    }

    /// Publishes all the pages that `tokens` fill, trading those that have a twin for it. No step
    /// yet to be sent may write to them. Returns the first entry that changed.
    pub fn merge(&mut self, table: &mut PageTable, tokens: &[Token]) -> Option<usize> {
        let mut first = None;
        loop {
            self.publish(table, tokens);
            let Some(key) = table.next_key(tokens) else { return first };
            let twin = self.tree[&key];
            self.hold(twin);
            self.let_go(std::mem::replace(&mut table.pages[table.shared], twin));
            first.get_or_insert(table.shared);
            table.shared += 1;
        }
    }

    pub fn release(&mut self, table: PageTable) {
        table.pages.into_iter().rev().for_each(|page| self.let_go(page));
    }

    /// Frees the cached pages that no sequence holds.
    pub fn forget(&mut self) {
        while let Some(page) = self.evict() {
            self.free.push(page);
        }
    }

    fn page(&mut self, id: PageId) -> &mut Page {
        &mut self.pages[id.0 as usize]
    }

    fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.holders += 1;
    }

    fn let_go(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        page.holders -= 1;
        if page.holders == 0 && page.key.is_some() {
            self.clock += 1;
            page.idle_since = self.clock;
            self.idle.insert(self.clock, id);
        } else if page.holders == 0 {
            self.free.push(id);
        }
    }

    fn create(&mut self) -> Option<PageId> {
        (self.pages.len() < self.capacity).then(|| {
            self.pages.push(Page::default());
            PageId(self.pages.len() as u32 - 1)
        })
    }

    fn evict(&mut self) -> Option<PageId> {
        let (_, page) = self.idle.pop_first()?;
        let key = self.page(page).key.take()?;
        self.tree.remove(&key)
    }

    /// Panics unless every page is held by exactly these tables, or idle in the tree, or free.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a PageTable>) {
        let mut holders = vec![0; self.pages.len()];
        tables.flat_map(PageTable::pages).for_each(|page| holders[page.0 as usize] += 1);
        for (id, page) in (0..).map(PageId).zip(&self.pages) {
            assert_eq!(page.holders, holders[id.0 as usize]);
            assert!(page.holders <= 1 || page.key.is_some(), "a private page is shared");
            let idle = self.idle.get(&page.idle_since) == Some(&id);
            assert_eq!(idle, page.holders == 0 && page.key.is_some());
            assert_eq!(self.free.contains(&id), page.holders == 0 && page.key.is_none());
            if let Some(key @ (parent, _)) = page.key {
                assert_eq!(self.tree[&key], id);
                assert!(parent.is_none_or(|parent| self.pages[parent.0 as usize].key.is_some()));
            }
        }
        assert_eq!(self.available(), self.capacity - holders.iter().filter(|&&n| n > 0).count());
    }
}
