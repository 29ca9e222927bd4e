//! Lists that the services give a page at a time.

use gleaner_protocol::jobs::{Page, PageQuery};

use crate::error::Result;

pub struct Listing<T> {
    pub items: Vec<T>,
    pub is_first: bool,
    /// The cursor of the next page, if that has anything on it.
    pub next: Option<String>,
}

pub async fn one_page<T, F: Future<Output = Result<Page<T>>>>(
    query: PageQuery,
    fetch: impl Fn(PageQuery) -> F,
) -> Result<Listing<T>> {
    let is_first = query.cursor().is_none();
    let Page { items, cursor } = fetch(query).await?;
    let has_more = !fetch(PageQuery { after: Some(cursor.clone()) }).await?.items.is_empty();
    Ok(Listing { is_first, next: (has_more && !items.is_empty()).then_some(cursor), items })
}

pub async fn all_pages<T, F: Future<Output = Result<Page<T>>>>(
    fetch: impl Fn(PageQuery) -> F,
) -> Result<Vec<T>> {
    let (mut all, mut after) = (Vec::new(), None);
    loop {
        let Page { items, cursor } = fetch(PageQuery { after }).await?;
        if items.is_empty() {
            return Ok(all);
        }
        all.extend(items);
        after = Some(cursor);
    }
}
