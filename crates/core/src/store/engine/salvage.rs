//! Reads the rows of a corrupt database whose schema or interior pages are unreadable.
//!
//! SQLite still decodes the rows. It gets a copy of the file with a new first page, and a schema that points at the
//! remaining pages. The offsets are those of <https://www.sqlite.org/fileformat2.html>.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, params};
use tempfile::TempDir;

/// SQLite's default, which the store does not change.
const PAGE_SIZE: usize = 4096;
const FILE_SIGNATURE: &[u8] = b"SQLite format 3\0";
const PAGE_COUNT_FIELD: std::ops::Range<usize> = 28..32;
const FIRST_TRUNK_OFFSET: usize = 32;
const TABLE_LEAF_TYPE: u8 = 13;
const B_TREE_TYPES: [u8; 4] = [2, 5, 10, TABLE_LEAF_TYPE];

type Page = [u8; PAGE_SIZE];

/// A temporary copy of a corrupt database, with an empty schema.
pub struct SalvageCopy {
    path: PathBuf,
    /// The table leaf pages that are in use. Empty if the list of free pages is unreadable, because a free page can
    /// have an outdated version of a row.
    pub leaf_pages: Vec<u32>,
    _directory: TempDir,
}

impl SalvageCopy {
    pub fn create(source: &Path, parent_directory: &Path) -> Result<Self> {
        let directory = tempfile::tempdir_in(parent_directory)?;
        let (path, blank_page) = (directory.path().join("copy.db"), build_blank_page(directory.path())?);
        fs::copy(source, &path)?;
        let has_header = read_page(&mut File::open(&path)?, 1).is_ok_and(|page| page.starts_with(FILE_SIGNATURE));
        if !has_header {
            write_first_page(&path, &blank_page)?;
        }
        if source.with_extension("db-wal").exists() {
            fs::copy(source.with_extension("db-wal"), path.with_extension("db-wal"))?;
        }
        // Moves the write-ahead log into the file. If that fails, the file's own pages are still readable.
        let _ = Connection::open(&path)?.execute_batch("PRAGMA writable_schema = ON; PRAGMA wal_checkpoint(TRUNCATE)");
        let _ = fs::remove_file(path.with_extension("db-wal"));

        let mut file = File::open(&path)?;
        let page_count = u32::try_from(file.metadata()?.len() / PAGE_SIZE as u64)?;
        let mut leaf_pages = Vec::new();
        if has_header && let Some(free_pages) = list_free_pages(&mut file, page_count) {
            leaf_pages.extend((2..=page_count).filter(|number| {
                !free_pages.contains(number)
                    && read_page(&mut file, *number).is_ok_and(|page| page[0] == TABLE_LEAF_TYPE)
            }));
        }
        write_first_page(&path, &blank_page)?;
        Ok(Self { path, leaf_pages, _directory: directory })
    }

    /// Attaches the copy as `salvage`. `connection` must have `writable_schema` set.
    pub fn attach(&self, connection: &Connection) -> Result<()> {
        connection.execute("ATTACH ? AS salvage", [self.path.to_string_lossy()])?;
        Ok(connection.execute_batch("PRAGMA salvage.journal_mode = MEMORY; PRAGMA salvage.synchronous = OFF")?)
    }

    /// Declares the tables of `main`. The same scripts created both databases, so their root pages are the same.
    pub fn declare_tables(&self, connection: &Connection) -> Result<()> {
        let (mut file, query) = (File::open(&self.path)?, "SELECT rootpage FROM main.sqlite_schema WHERE rootpage > 1");
        let mut roots: Vec<u32> =
            connection.prepare(query)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        // The search for readable rows below an unreadable root would be slow, and find none.
        roots.retain(|&root| read_page(&mut file, root).is_ok_and(|page| B_TREE_TYPES.contains(&page[0])));
        connection.execute(
            "INSERT INTO salvage.sqlite_schema
             SELECT * FROM main.sqlite_schema WHERE rootpage IN (SELECT value FROM json_each(?))",
            [serde_json::to_string(&roots)?],
        )?;
        reload_schema(connection)
    }

    /// Declares each of `pages` as the root of a table `page_NUMBER` with the columns of `events`, and nothing else.
    pub fn declare_event_pages(&self, connection: &Connection, pages: &[u32]) -> Result<()> {
        connection.execute("DELETE FROM salvage.sqlite_schema", [])?;
        connection.execute(
            "INSERT INTO salvage.sqlite_schema
             SELECT 'table', 'page_' || value, 'page_' || value, value,
                    'CREATE TABLE page_' || value || substr(sql, instr(sql, '('))
             FROM main.sqlite_schema, json_each(?) WHERE name = 'events'",
            params![serde_json::to_string(pages)?],
        )?;
        reload_schema(connection)
    }
}

fn reload_schema(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch("PRAGMA writable_schema = RESET; PRAGMA writable_schema = ON")?)
}

/// Returns the first page of a database without tables. Its page count is zero, so SQLite uses the file's size.
fn build_blank_page(directory: &Path) -> Result<Page> {
    let path = directory.join("blank.db");
    Connection::open(&path)?.execute_batch("CREATE VIEW blank AS SELECT 1; DROP VIEW blank")?;
    let mut page = read_page(&mut File::open(path)?, 1)?;
    page[PAGE_COUNT_FIELD].fill(0);
    Ok(page)
}

fn write_first_page(path: &Path, page: &Page) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(page)
}

/// The first page has the `number` 1.
fn read_page(file: &mut File, number: u32) -> io::Result<Page> {
    let mut page = [0; PAGE_SIZE];
    file.seek(SeekFrom::Start(u64::from(number - 1) * PAGE_SIZE as u64))?;
    file.read_exact(&mut page).map(|()| page)
}

/// Each trunk page has the number of the next one, a count, and that many numbers of free pages.
fn list_free_pages(file: &mut File, page_count: u32) -> Option<HashSet<u32>> {
    let parse_numbers = |page: Page| Vec::from_iter(page.as_chunks().0.iter().copied().map(u32::from_be_bytes));
    let (mut free_pages, mut trunk) = (HashSet::new(), parse_numbers(read_page(file, 1).ok()?)[FIRST_TRUNK_OFFSET / 4]);
    while trunk != 0 {
        if trunk > page_count || !free_pages.insert(trunk) {
            return None;
        }
        let numbers = parse_numbers(read_page(file, trunk).ok()?);
        free_pages.extend(numbers[2..].get(..numbers[1] as usize)?);
        trunk = numbers[0];
    }
    Some(free_pages)
}
