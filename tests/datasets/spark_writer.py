"""Write the Parquet directories for `test_parquet_directories.py` into the directory `sys.argv[1]`, with Spark."""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession

ORDERS_QUERY = """
SELECT id,
       CAST(id + 0.25 AS DECIMAL(9, 2)) AS price,
       CAST(id * 1000.5 AS DECIMAL(38, 18)) AS revenue,
       IF(id % 2 = 0, TIMESTAMP '9999-12-31 00:00:00', TIMESTAMP '2024-01-31 08:30:00') AS valid_until,
       DATE '2024-01-01' + CAST(id AS INT) AS ordered,
       named_struct('age', id + 20, 'address', named_struct('city', 'Bern')) AS customer,
       array(id, 0.5D) AS embedding,
       array('sale', 'new') AS tags,
       map('risk', id * 0.5D) AS scores,
       array(named_struct('price', CAST(id AS DECIMAL(9, 2))), named_struct('price', 2.50)) AS items,
       IF(id % 2 = 0, 'kept', 'returned') AS label,
       IF(id < 20, 2, 10) AS month,
       CASE WHEN id % 20 < 10 THEN 'a/b: 100%' END AS shop
FROM range(0, 40, 1, 1)
"""
SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "INT96",
    # These options shorten the start of the JVM.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.sql.codegen.wholeStage": "false",
}


def write_directories(output_directory):
    with SparkSession.builder.master("local[1]").config(map=SETTINGS).getOrCreate() as spark:
        spark.sql(ORDERS_QUERY).write.partitionBy("month", "shop").parquet(str(output_directory / "orders.parquet"))
        for query in "SELECT 1 AS amount, 'a' AS label", "SELECT 'b' AS label, 2.5D AS amount, 'new' AS channel":
            spark.sql(query).write.mode("append").parquet(str(output_directory / "appended"))


if __name__ == "__main__":
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    write_directories(Path(sys.argv[1]))
